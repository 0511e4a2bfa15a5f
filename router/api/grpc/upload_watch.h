#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/status/status.h"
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
  size_t CountSlow();
  absl::Status Charge(size_t uploads);
  std::vector<Refuse> TakeOldest(size_t count);

  const std::shared_ptr<MemoryBudget> budget_;
  const size_t max_message_bytes_;
  const size_t bytes_at_start_;
  MemoryLease lease_;  // Only the thread touches it.
  std::mutex mutex_;   // Guards the next two.
  std::map<Id, Upload> uploads_;
  Id last_id_ = 0;
  std::condition_variable_any added_;
  std::jthread thread_{[this](const std::stop_token& stop) { Run(stop); }};
};

}  // namespace tandem
