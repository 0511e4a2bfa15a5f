#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace tandem::cpu {

// Runs loops of a few microseconds and up on the caller and its helper threads.
//
// Each thread starts on its own contiguous share, so that it streams through memory, and then takes
// from the others. A loop never waits for a helper that has not joined it, so losing a core to
// another process costs only that core's work. Helpers sleep when no loop comes for a while.
class ThreadPool {
 public:
  // `threads` counts the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }
  // The tasks that the caller has finished. Thread-safe.
  uint64_t progress() const { return progress_.load(std::memory_order_relaxed); }

  // Calls body(task) once for each task in [0, tasks). One caller at a time, and no loop inside
  // another, unless that one has a single task.
  void Run(int tasks, absl::FunctionRef<void(int)> body);

  // As Run, giving each task `grain` items, for items too small to be worth a task each.
  void RunGrouped(int items, int grain, absl::FunctionRef<void(int)> body);

 private:
  struct alignas(64) Share {
    std::atomic<int> next = 0;
    int end = 0;
  };

  void Help(int thread);
  void Work(int thread);
  void CountTask() { progress_.store(progress() + 1, std::memory_order_relaxed); }

  std::vector<Share> shares_;
  const absl::FunctionRef<void(int)>* body_ = nullptr;
  alignas(64) std::atomic<uint32_t> phase_ = 0;  // Odd while a loop is open.
  std::atomic<uint32_t> joined_ = 0;             // Helpers that may be inside the loop.
  std::atomic<bool> stopping_ = false;
  std::vector<std::thread> helpers_;
  alignas(64) std::atomic<uint64_t> progress_ = 0;
};

}  // namespace tandem::cpu
