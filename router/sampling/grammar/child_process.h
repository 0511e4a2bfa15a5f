#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

struct ChildLimits {
  std::chrono::milliseconds cpu_time;
  std::chrono::milliseconds wall_time;
  size_t memory_bytes;  // Address space beyond this process's.
  size_t result_bytes;
};

// Runs `work` in a forked, low-priority copy of this process, and waits for its result. The copy
// has one thread, so `work` must take no lock that another thread might hold; malloc is safe.
// Besides the errors of `work`:
//   DeadlineExceeded   it used up its processor time;
//   ResourceExhausted  it used up its memory, or crashed;
//   OutOfRange         its result is too large;
//   Unavailable        the machine is too busy: no process could be made, the wall time passed, or
//                      something else killed it;
//   Cancelled          on `stop`.
absl::StatusOr<std::string> RunInChild(const std::function<absl::StatusOr<std::string>()>& work,
                                       const ChildLimits& limits, const std::stop_token& stop);

}  // namespace tandem
