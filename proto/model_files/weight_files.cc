#include "proto/model_files/weight_files.h"

#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/other_formats.h"
#include "proto/runtime/files.h"

namespace tandem {

absl::StatusOr<std::set<std::string>> ReadWeightsIndex(const std::filesystem::path& index) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextFile(index));
  const Json json = ParseJson(text, "").value_or(Json());
  const auto map = json.find("weight_map");
  if (map == json.end() || map->empty()) {
    return absl::InvalidArgumentError(index.string() + " is not a JSON object with a weight_map");
  }
  std::set<std::string> names;
  for (const auto& [tensor, file] : map->items()) {
    if (!file.is_string() || std::filesystem::path(file.get<std::string>()).has_parent_path()) {
      return absl::InvalidArgumentError(absl::StrCat(index.string(), " must map ",
                                                     absl::CHexEscape(tensor),
                                                     " to the name of a file beside it"));
    }
    names.insert(file.get<std::string>());
  }
  return names;
}

absl::StatusOr<std::set<std::string>> ListWeightFiles(const std::filesystem::path& folder) {
  std::error_code ignored;
  if (std::filesystem::exists(folder / kSingleWeightsFile, ignored)) {
    return std::set<std::string>{std::string(kSingleWeightsFile)};
  }
  if (!std::filesystem::exists(folder / kWeightsIndexFile, ignored)) {
    return absl::NotFoundError(absl::StrCat(folder.string(), " has neither ", kSingleWeightsFile,
                                            " nor ", kWeightsIndexFile, OtherFormatHint(folder)));
  }
  return ReadWeightsIndex(folder / kWeightsIndexFile);
}

}  // namespace tandem
