#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

struct ChildLimits {
  std::chrono::milliseconds time;  // Wall time.
  size_t memory_bytes;             // Address space beyond this process's.
  size_t result_bytes;
};

// Runs `work` in a forked, low-priority copy of this process, and waits for its result. The copy
// has one thread, so `work` must take no lock that another thread might hold; malloc is safe.
// Besides the errors of `work`: DeadlineExceeded for the time limit, ResourceExhausted for the
// other limits and for a crash, Cancelled on `stop`, Unavailable if no process could be made.
absl::StatusOr<std::string> RunInChild(const std::function<absl::StatusOr<std::string>()>& work,
                                       const ChildLimits& limits, const std::stop_token& stop);

}  // namespace tandem
