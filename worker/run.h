#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "engine/load.h"
#include "proto/runtime/tls.h"
#include "worker/ranks/terms.h"

namespace tandem {

struct RankOptions {
  int size = 1;
  int rank = 0;
  std::string leader;  // HOST:PORT, where the first rank waits for the others.
  double timeout_seconds = 10;
  // Where the first rank serves routers.
  std::string host = "127.0.0.1";
  int port = -1;
  int admin_port = -1;
  std::shared_ptr<const TlsIdentity> tls;
  std::chrono::seconds stall_limit{3};
  std::chrono::seconds drain_limit{300};
  // If set, the first rank does this and ends, in place of serving.
  std::function<absl::Status(Engine&)> task;

  // Whether they fit together.
  absl::Status Check() const;
};

// Loads this process's shard of the model in `folder`. The first rank then serves routers until a
// signal, and the others follow it. `flags` are those that must be equal on all ranks.
//
// If a group or a device fails the process exits, since a thread may be stuck in a pass.
absl::Status RunRank(const RankOptions& options, const std::filesystem::path& folder,
                     const std::shared_ptr<Backend>& backend, LoadOptions load, Terms flags);

}  // namespace tandem
