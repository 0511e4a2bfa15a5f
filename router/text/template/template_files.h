#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

struct TemplateSource {
  std::string text;
  std::string origin;  // For errors.
};

using SpecialTokens = std::map<std::string, std::string>;  // By variable, such as bos_token.

// What a model folder says about its chat template.
struct TemplateFiles {
  TemplateSource usual;  // The one named "default".
  std::optional<TemplateSource> tool_use;
  bool tool_use_is_built_in = false;
  SpecialTokens tokens;
};

// Looks where ChatTemplate::Load says.
absl::StatusOr<TemplateFiles> ReadTemplateFiles(const std::filesystem::path& model_folder,
                                                const std::filesystem::path& override_file);

}  // namespace tandem
