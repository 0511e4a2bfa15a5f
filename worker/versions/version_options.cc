#include "worker/versions/version_options.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "proto/model_files/model_location.h"

namespace tandem {

absl::StatusOr<VersionOptions> VersionOptions::Locate(const std::filesystem::path& model,
                                                      const std::vector<std::string>& lora_modules,
                                                      const std::string& updates_dir) {
  VersionOptions options = {.model = model, .updates_dir = updates_dir};
  for (const std::string& module : lora_modules) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(module, absl::MaxSplits('=', 1));
    const auto& [name, path] = parts;
    if (name.empty() || path.empty()) {
      return absl::InvalidArgumentError(
          absl::StrCat("--lora-modules has ", module, "; write each adapter as NAME=PATH"));
    }
    if (options.adapters.contains(name)) {
      return absl::InvalidArgumentError(absl::StrCat("--lora-modules names ", name, " twice"));
    }
    ASSIGN_OR_RETURN(options.adapters[name], LocateAdapter(path),
                     _.SetPrepend() << "--lora-modules " << name << ": ");
  }
  return options;
}

}  // namespace tandem
