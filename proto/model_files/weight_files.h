#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace tandem {

inline constexpr std::string_view kSingleWeightsFile = "model.safetensors";
inline constexpr std::string_view kWeightsIndexFile = "model.safetensors.index.json";

// The files that a safetensors index names. Each must lie beside the index.
absl::StatusOr<std::set<std::string>> ReadWeightsIndex(const std::filesystem::path& index);

// The names of the files that hold a model's weights. The single file wins over an index.
absl::StatusOr<std::set<std::string>> ListWeightFiles(const std::filesystem::path& folder);

}  // namespace tandem
