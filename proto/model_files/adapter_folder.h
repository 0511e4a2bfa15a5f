#pragma once

// The files of a LoRA adapter, as PEFT saves them.

#include <filesystem>
#include <string_view>

#include "proto/model_files/weight_files.h"

namespace tandem {

inline constexpr std::string_view kAdapterConfigFile = "adapter_config.json";
inline constexpr std::string_view kAdapterWeightsFile = "adapter_model.safetensors";

inline bool IsAdapterFolder(const std::filesystem::path& folder) {
  std::error_code ignored;
  return is_regular_file(folder / kAdapterConfigFile, ignored);
}

// Whether the folder stands for an adapter, and not for a whole model with an adapter beside it.
// has(name) says whether it has a file.
template <class Has>
bool HasOnlyAdapter(Has has) {
  return has(kAdapterConfigFile) && !has(kSingleWeightsFile) && !has(kWeightsIndexFile);
}

inline bool IsAdapterOnly(const std::filesystem::path& folder) {
  std::error_code ignored;
  return HasOnlyAdapter([&](std::string_view name) { return exists(folder / name, ignored); });
}

}  // namespace tandem
