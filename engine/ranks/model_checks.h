#pragma once

// What a rank finds out about a model before it joins a group.

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

// A hash of the config, and of the size and scattered samples of each file of weights. It tells
// models apart, fine-tunes included, without reading the other ranks' shards.
absl::StatusOr<std::string> SampleModel(const std::filesystem::path& folder);

}  // namespace tandem
