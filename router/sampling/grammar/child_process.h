#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstddef>
#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

struct ChildLimits {
  std::chrono::milliseconds cpu_time;
  std::chrono::milliseconds wall_time;
  size_t memory_bytes;  // Address space beyond this process's.
  size_t result_bytes;
};

// Runs `work` in a forked, low-priority copy of this process, and waits for its result. This
// process must have only one thread: the copy would wait for ever for a lock that another thread
// held. Besides the errors of `work`:
//   DeadlineExceeded   it used up its processor time;
//   ResourceExhausted  it used up its memory, or crashed;
//   OutOfRange         its result is too large;
//   Unavailable        the machine is too busy: no process could be made, the wall time passed, or
//                      something else killed it.
absl::StatusOr<std::string> RunInChild(const std::function<absl::StatusOr<std::string>()>& work,
                                       const ChildLimits& limits);

// For a child just after a fork: has the kernel kill it when `parent` ends.
void DieWithParent(pid_t parent);

}  // namespace tandem
