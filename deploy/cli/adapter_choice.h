#pragma once

// The LoRA adapters that a local server starts with.

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/model_files/model_location.h"

namespace tandem {

// Takes the values of --lora-modules, downloads those from the hub, and gives each as NAME=FOLDER.
absl::StatusOr<std::vector<std::string>> LocateAdapters(const std::vector<std::string>& modules);

// The model that the adapter in `folder` was trained on.
absl::StatusOr<ModelReference> BaseOfAdapter(const std::filesystem::path& folder);

}  // namespace tandem
