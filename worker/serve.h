#pragma once

#include "absl/status/status.h"
#include "engine/load.h"
#include "proto/model_files/model_identity.h"
#include "proto/runtime/admin_server.h"
#include "worker/rank_options.h"
#include "worker/supervisor.h"

namespace tandem {

// The life of rank 0 once it has loaded: serves routers until a signal, or until a follower asks
// for a drain. `supervisor` is null for a rank that is alone.
absl::Status ServeRouters(const RankOptions& options, const ModelIdentity& identity,
                          const LoadedEngine& loaded, AdminServer& admin, Supervisor* supervisor);

}  // namespace tandem
