#pragma once

#include <filesystem>
#include <map>
#include <stop_token>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

// Tells one model from another, however its checkpoint is sharded, and whatever precision or device
// would run it. The hashes catch accidents, not forgery.
struct ModelIdentity {
  // Reads all of the weights, unless their hashes are remembered (see HashWeightFiles), or
  // until a `stop`.
  static absl::StatusOr<ModelIdentity> Of(const std::filesystem::path& folder,
                                          const std::stop_token& stop = {});
  // The same for a model whose weights are made up from its config.
  static absl::StatusOr<ModelIdentity> OfSynthetic(const std::filesystem::path& folder);

  // One hash of both the settings and the weights.
  std::string hash() const;

  // The values in config.json, as JSON, by keys such as "rope_scaling.factor". Those known to have
  // no effect on the logits are left out.
  std::map<std::string, std::string> settings;
  // A hash of every tensor's name, type, shape and values. Empty unless all can be read.
  std::string weights;
  // The SHA-256 of each file of weights, by name. Without `weights`, these are from the hub's
  // listing, if the folder is a snapshot that has one.
  std::map<std::string, std::string> files;
};

// A text that changes whenever config.json or a file of weights is written or replaced. Quick.
std::string CheckpointStamp(const std::filesystem::path& folder);

}  // namespace tandem
