#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "proto/runtime/mutex.h"
#include "router/request/memory_budget.h"

namespace tandem {

// Counts gRPC messages that are still arriving against the budget. gRPC tells a message's size only
// once it has all of it, so while some are slow to arrive, they are charged with whatever the
// process holds that the budget does not explain. If that does not fit, the oldest are refused.
// Thread-safe.
class UploadWatch {
 public:
  using Id = uint64_t;
  using Refuse = std::function<void(const absl::Status&)>;

  UploadWatch(std::shared_ptr<MemoryBudget> budget, size_t max_message_bytes);

  // `refuse` is called at most once, from the watch's thread, and perhaps just after Remove.
  Id Add(Refuse refuse);
  void Remove(Id id);

 private:
  using Clock = std::chrono::steady_clock;
  struct Upload {
    Clock::time_point start;
    Refuse refuse;
  };

  void Run(const std::stop_token& stop);
  // How many uploads have been arriving for more than one period of the watch.
  size_t CountSlow();
  // Leases the memory that the budget does not explain, up to what so many uploads could hold.
  absl::Status Charge(size_t uploads);
  std::vector<Refuse> TakeOldest(size_t count);

  const std::shared_ptr<MemoryBudget> budget_;
  const size_t max_message_bytes_;
  const size_t bytes_at_start_;
  MemoryLease lease_;  // Only the thread touches it.
  Mutex mutex_;
  std::map<Id, Upload> uploads_ ABSL_GUARDED_BY(mutex_);  // Oldest first.
  Id last_id_ ABSL_GUARDED_BY(mutex_) = 0;
  std::condition_variable_any added_;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

}  // namespace tandem
