#include "kernels/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <algorithm>
#include <chrono>

namespace tandem::cpu {
namespace {

// Longer than the serial parts of a step; far shorter than a step.
constexpr std::chrono::microseconds kSpinTime(300);

// Returns the first value of `word` that differs from `old`. It spins for a while and then sleeps.
// It never yields: on a busy machine that gives away a whole time slice, in every loop of a step.
uint32_t AwaitChange(const std::atomic<uint32_t>& word, uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 1; word == old; ++spins) {
    hwy::Pause();
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > deadline) word.wait(old);
  }
  return word;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  for (int thread = 1; thread < threads; ++thread) {
    helpers_.emplace_back([this, thread] { Help(thread); });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  phase_ += 2;
  phase_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::Run(int tasks, absl::FunctionRef<void(int)> body) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task, CountTask()) body(task);
    return;
  }
  for (int64_t thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(tasks * thread / threads(), std::memory_order_relaxed);
    shares_[thread].end = tasks * (thread + 1) / threads();
  }
  body_ = &body;
  ++phase_;
  phase_.notify_all();
  Work(0);
  ++phase_;
  for (uint32_t joined = joined_; joined > 0;) joined = AwaitChange(joined_, joined);
}

void ThreadPool::RunGrouped(int items, int grain, absl::FunctionRef<void(int)> body) {
  Run((items + grain - 1) / grain, [&](int task) {
    for (int item = task * grain; item < std::min(items, (task + 1) * grain); ++item) body(item);
  });
}

void ThreadPool::Help(int thread) {
  uint32_t phase = 0;
  while (!stopping_) {
    phase = AwaitChange(phase_, phase);
    if (phase % 2 == 0) continue;
    ++joined_;
    if (phase_ == phase) Work(thread);  // Otherwise the loop closed before this thread joined.
    --joined_;
    joined_.notify_one();
  }
}

void ThreadPool::Work(int thread) {
  for (int offset = 0; offset < threads(); ++offset) {
    Share& share = shares_[(thread + offset) % threads()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) (*body_)(task);
      if (thread == 0) CountTask();
    }
  }
}

}  // namespace tandem::cpu
