#pragma once

#include <chrono>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "router/dispatch/call.h"

namespace tandem {

// How long a call may wait for a replica, and for its own client.
struct TimeLimits {
  // A call without a replica fails this long before its deadline. Its client then learns why, where
  // the deadline itself would say only DEADLINE_EXCEEDED.
  static constexpr std::chrono::milliseconds kDeadlineMargin{200};

  bool WaitedTooLong(const Call& call, DispatchTime now) const {
    return now - call.waiting_since > replica_wait ||
           now + kDeadlineMargin > call.caller().deadline;
  }

  // Fails if the client has not kept up for too long.
  absl::Status CheckClient(const Call& call, DispatchTime now) const {
    if (now - call.last_read <= slow_client) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrCat("the client left its stream unread for ",
                                                     slow_client.count(),
                                                     " s (see --slow-client-seconds)"));
  }

  std::chrono::seconds replica_wait{30};  // While no replica can take the call.
  std::chrono::seconds slow_client{60};   // While its client leaves the reply unread.
};

}  // namespace tandem
