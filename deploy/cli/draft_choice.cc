#include "deploy/cli/draft_choice.h"

#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "deploy/cli/pull.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

Json VocabSize(const Json& config) {
  const Json text = config.value("text_config", Json());
  return text.contains("vocab_size") ? text["vocab_size"] : config.value("vocab_size", Json());
}

}  // namespace

absl::StatusOr<DraftChoice> DraftChoice::Locate(const std::string& name,
                                                const std::filesystem::path& target) {
  if (name.empty() || name == kNgram || name == kMtp) return DraftChoice();
  ASSIGN_OR_RETURN(const std::filesystem::path folder,
                   LocateModel({name}, ModelFiles::kAll, DownloadModel),
                   _.SetPrepend() << "--draft: ");
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(folder / "config.json"));
  ASSIGN_OR_RETURN(const Json targets, ReadJsonObject(target / "config.json"));
  const bool dspark = config.contains("dspark_block_size") ||
                      config.contains("speculators_model_type") ||
                      absl::StrContains(config.value("architectures", Json()).dump(), "DSpark");
  if (!dspark && VocabSize(config) != VocabSize(targets)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--draft: ", (folder / "config.json").string(), ": vocab_size is ",
                     VocabSize(config).dump(), "; the target's is ", VocabSize(targets).dump()));
  }
  return DraftChoice{folder, dspark};
}

}  // namespace tandem
