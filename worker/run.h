#pragma once

#include <filesystem>
#include <memory>

#include "absl/status/status.h"
#include "engine/load.h"
#include "worker/rank_options.h"
#include "worker/ranks/terms.h"

namespace tandem {

// Loads this process's shard of the model in `folder`. Rank 0 then serves routers until a signal,
// and the others follow it. `flags` are those that must be equal on all ranks.
//
// If a group or a device fails the process exits, since a thread may be stuck in a pass.
absl::Status RunRank(const RankOptions& options, const std::filesystem::path& folder,
                     const std::shared_ptr<Backend>& backend, LoadOptions load, Terms flags);

}  // namespace tandem
