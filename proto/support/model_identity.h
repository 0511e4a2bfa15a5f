#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

// Tells one model from another without loading it, whatever precision or device would run it.
struct ModelIdentity {
  static absl::StatusOr<ModelIdentity> Of(const std::filesystem::path& folder);

  std::string shape;    // The type and the main sizes in config.json, in words.
  std::string weights;  // A hash of samples of the safetensors; empty unless all are there.
};

}  // namespace tandem
