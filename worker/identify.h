#pragma once

// Finds out which model a worker serves, so that routers and other ranks can refuse another one.

#include <filesystem>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"
#include "engine/load.h"
#include "proto/model_files/model_identity.h"

namespace tandem {

// Hashes the checkpoint in `folder`, or only its config if the weights are to be synthetic.
absl::StatusOr<ModelIdentity> IdentifyModel(const std::filesystem::path& folder,
                                            const LoadOptions& load,
                                            const std::stop_token& stop = {});

// The weights are read twice, to be hashed and to be loaded. This checks afterwards that they were
// the same. `stamp` is the folder's CheckpointStamp from before either.
absl::Status CheckUnchanged(const std::filesystem::path& folder, const std::string& stamp,
                            const ModelIdentity& identity);

}  // namespace tandem
