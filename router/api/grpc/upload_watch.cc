#include "router/api/grpc/upload_watch.h"

#include <malloc.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>

namespace tandem {
namespace {

// How often memory is measured. The fastest network brings tens of megabytes in this time.
constexpr std::chrono::milliseconds kPeriod(10);

// Resident memory that no file backs.
size_t PrivateBytes() {
  size_t mapped = 0;
  size_t resident = 0;
  size_t shared = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident >> shared;
  return (resident - shared) * sysconf(_SC_PAGESIZE);
}

}  // namespace

UploadWatch::UploadWatch(std::shared_ptr<MemoryBudget> budget, size_t max_message_bytes)
    : budget_(std::move(budget)),
      max_message_bytes_(max_message_bytes),
      bytes_at_start_(PrivateBytes()),
      lease_(budget_->Open("")) {}

UploadWatch::Id UploadWatch::Add(Refuse refuse) {
  const MutexLock lock(mutex_);
  uploads_.emplace(++last_id_, Upload{Clock::now(), std::move(refuse)});
  added_.notify_one();
  return last_id_;
}

void UploadWatch::Remove(Id id) {
  const MutexLock lock(mutex_);
  uploads_.erase(id);
}

void UploadWatch::Run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (lease_.bytes() == 0) {
      const MutexLock lock(mutex_);
      added_.wait(mutex_, stop, [&] {
        mutex_.AssumeHeld();
        return !uploads_.empty();
      });
    }
    std::this_thread::sleep_for(kPeriod);
    if (Charge(CountSlow()).ok()) continue;
    malloc_trim(0);  // Some of what is resident may have been freed.
    const size_t slow = CountSlow();
    if (Charge(slow).ok()) continue;
    const absl::Status refusal = absl::ResourceExhaustedError(
        "the server is overloaded: there is no memory for the requests that are arriving; try "
        "again later (see --memory-budget-mib)");
    for (const Refuse& refuse : TakeOldest((slow + 1) / 2)) refuse(refusal);
  }
}

size_t UploadWatch::CountSlow() {
  const Clock::time_point before = Clock::now() - kPeriod;
  const MutexLock lock(mutex_);
  return std::ranges::count_if(uploads_,
                               [&](const auto& one) { return one.second.start < before; });
}

absl::Status UploadWatch::Charge(size_t uploads) {
  const size_t explained = bytes_at_start_ + budget_->used() - lease_.bytes();
  const size_t held = uploads > 0 ? PrivateBytes() : 0;
  const size_t unexplained = held - std::min(held, explained);
  return lease_.Resize(std::min(unexplained, uploads * max_message_bytes_), "uploads");
}

std::vector<UploadWatch::Refuse> UploadWatch::TakeOldest(size_t count) {
  const MutexLock lock(mutex_);
  std::vector<Refuse> taken;
  while (taken.size() < count && !uploads_.empty()) {
    taken.push_back(std::move(uploads_.extract(uploads_.begin()).mapped().refuse));
  }
  return taken;
}

}  // namespace tandem
