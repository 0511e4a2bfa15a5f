#include "deploy/cli/adapter_choice.h"

#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "deploy/cli/pull.h"
#include "engine/adapters/lora_config.h"
#include "proto/model_files/adapter_folder.h"

namespace tandem {
namespace {

// vLLM also takes a JSON object with a name and a path.
absl::StatusOr<std::pair<std::string, std::string>> NameAndPath(const std::string& module) {
  std::pair<std::string, std::string> parts = absl::StrSplit(module, absl::MaxSplits('=', 1));
  if (module.starts_with('{')) {
    ASSIGN_OR_RETURN(const Json object, ParseJson(module, "--lora-modules"));
    const auto text = [&](const char* key) {
      const Json value = object.value(key, Json());
      return value.is_string() ? value.get<std::string>() : "";
    };
    parts = {text("name"), text("path")};
  }
  const auto& [name, path] = parts;
  if (!name.empty() && !path.empty() && name.find('=') == name.npos) return parts;
  return absl::InvalidArgumentError(
      absl::StrCat("--lora-modules has ", module, "; write each adapter as NAME=PATH"));
}

// An adapter that its config rules out is refused before any base is downloaded or loaded.
absl::StatusOr<std::filesystem::path> LocateAndCheckAdapter(const std::string& path) {
  ASSIGN_OR_RETURN(std::filesystem::path folder,
                   LocateModel({path}, ModelFiles::kAdapter, DownloadModel));
  RETURN_IF_ERROR(LoraConfig::Read(folder / kAdapterConfigFile).status());
  return folder;
}

}  // namespace

absl::StatusOr<std::vector<std::string>> LocateAdapters(const std::vector<std::string>& modules) {
  std::vector<std::string> located;
  for (const std::string& module : modules) {
    ASSIGN_OR_RETURN(const auto parts, NameAndPath(module));
    ASSIGN_OR_RETURN(const std::filesystem::path folder, LocateAndCheckAdapter(parts.second),
                     _.SetPrepend() << "--lora-modules " << parts.first << ": ");
    located.push_back(absl::StrCat(parts.first, "=", folder.string()));
  }
  return located;
}

absl::StatusOr<ModelReference> BaseOfAdapter(const std::filesystem::path& folder) {
  constexpr std::string_view kBaseKey = "base_model_name_or_path";
  RETURN_IF_ERROR(LoraConfig::Read(folder / kAdapterConfigFile).status());
  ASSIGN_OR_RETURN(const Config config, Config::Read(folder / kAdapterConfigFile));
  ModelReference base = {config.String(kBaseKey, "")};
  std::error_code ignored;
  if (IsOnHub(base.name)) {
    base.revision = config.String("revision", base.revision);
  } else if (!std::filesystem::exists(base.name, ignored) || IsAdapterOnly(base.name)) {
    config.Refuse(kBaseKey,
                  "that is no model on this machine and no hub name, so give the base as MODEL "
                  "and the adapter as --lora-modules NAME=PATH");
  }
  RETURN_IF_ERROR(config.status());
  return base;
}

}  // namespace tandem
