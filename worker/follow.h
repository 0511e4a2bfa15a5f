#pragma once

#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "proto/runtime/admin_server.h"
#include "worker/ranks/rank_group.h"

namespace tandem {

// Makes SIGINT and SIGTERM end the process at once with code 0. A follower that is still starting
// has nothing to finish.
void ExitOnStopSignals();

// The life of a follower once it has loaded. `run_steps` runs the leader's steps until the group
// ends, and returns why it did. The leader needs all its ranks to finish its requests, so meanwhile
// SIGTERM only asks it to drain the group. SIGINT or a second SIGTERM ends the process.
absl::Status FollowLeader(std::string_view leader_address, RankGroup& group, AdminServer& admin,
                          absl::FunctionRef<absl::Status()> run_steps);

}  // namespace tandem
