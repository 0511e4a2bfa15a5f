#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// Where a worker finds its weights and adapters.
struct VersionOptions {
  // From the flags --lora-modules and --updates-dir. It downloads adapters from the hub.
  static absl::StatusOr<VersionOptions> Locate(const std::filesystem::path& model,
                                               const std::vector<std::string>& lora_modules,
                                               const std::string& updates_dir);

  std::filesystem::path model;
  std::map<std::string, std::filesystem::path> adapters;  // By name.
  std::filesystem::path updates_dir;                      // Empty if it takes no updates.
};

}  // namespace tandem
