#include "proto/model_files/gguf/file_names.h"

#include <algorithm>
#include <fstream>
#include <map>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "proto/model_files/hub_cache.h"

namespace tandem {
namespace {

constexpr std::string_view kGgufExtension = ".gguf";
constexpr int kMaxGgufParts = 512;

// A file's path, less its extension and its number among the parts.
struct GgufName {
  std::string stem;
  int parts = 0;  // None if it is not named as a part.
};

GgufName ParseGgufName(std::string_view path) {
  const std::string_view whole = absl::StripSuffix(path, kGgufExtension);
  constexpr size_t kSuffixSize = std::string_view("-00001-of-00003").size();
  if (whole.size() == path.size() || whole.size() < kSuffixSize) return {std::string(whole)};
  const std::string_view stem = whole.substr(0, whole.size() - kSuffixSize);
  const std::string_view suffix = whole.substr(stem.size());
  int part = 0;
  int parts = 0;
  const bool numbered = absl::SimpleAtoi(suffix.substr(1, 5), &part) &&
                        absl::SimpleAtoi(suffix.substr(10), &parts) &&
                        suffix == absl::StrFormat("-%05d-of-%05d", part, parts);
  if (!numbered || part < 1 || part > parts || parts > kMaxGgufParts) return {std::string(whole)};
  return {std::string(stem), parts};
}

// From each model's stem to one of its files. Of a model that is there both split and whole, the
// whole one is taken. Image encoders and importance matrices are GGUF too, but are no models.
std::map<std::string, std::string> GgufModelsAmong(const std::vector<std::string>& files) {
  std::map<std::string, std::string> models;
  for (const std::string& file : files) {
    const std::string base = std::filesystem::path(file).filename();
    const std::vector<std::string_view> segments = absl::StrSplit(file, '/');
    if (!file.ends_with(kGgufExtension) || absl::StrContains(base, "mmproj") ||
        base.starts_with("imatrix") || base.ends_with("imatrix.gguf") ||
        !std::ranges::all_of(segments, IsFileName)) {
      continue;
    }
    const GgufName name = ParseGgufName(file);
    if (name.parts == 0 || !models.contains(name.stem)) models[name.stem] = file;
  }
  return models;
}

bool HasTag(std::string_view stem, std::string_view tag) {
  if (!absl::EndsWithIgnoreCase(stem, tag)) return false;
  return stem.size() == tag.size() || !absl::ascii_isalnum(stem[stem.size() - tag.size() - 1]);
}

}  // namespace

bool IsGgufFile(const std::filesystem::path& path) {
  std::error_code ignored;
  if (!std::filesystem::is_regular_file(path, ignored)) return false;
  std::string magic(4, '\0');
  std::ifstream(path, std::ios::binary).read(magic.data(), std::ssize(magic));
  return path.extension() == kGgufExtension || magic == "GGUF";
}

std::vector<std::filesystem::path> GgufParts(const std::filesystem::path& part) {
  const GgufName name = ParseGgufName(part.string());
  if (name.parts == 0) return {part};
  std::vector<std::filesystem::path> parts;
  for (int number = 1; number <= name.parts; ++number) {
    parts.emplace_back(absl::StrFormat("%s-%05d-of-%05d.gguf", name.stem, number, name.parts));
  }
  return parts;
}

absl::StatusOr<std::vector<std::string>> ChooseGguf(const std::vector<std::string>& files,
                                                    std::string_view repository,
                                                    std::string_view tag) {
  const std::map<std::string, std::string> models = GgufModelsAmong(files);
  const std::string wanted = ParseGgufName(tag).stem;
  std::vector<std::string> matches;
  for (const auto& [stem, file] : models) {
    if (models.contains(wanted) ? stem == wanted : HasTag(stem, wanted)) matches.push_back(file);
  }
  if (matches.size() == 1) {
    const std::vector<std::filesystem::path> parts = GgufParts(matches[0]);
    return std::vector<std::string>(parts.begin(), parts.end());
  }
  if (!matches.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(repository, " has several GGUF files for ", tag,
                     "; give one of these after the colon: ", absl::StrJoin(matches, ", ")));
  }
  if (models.empty()) {
    return absl::NotFoundError(
        absl::StrCat(repository, " has no GGUF files; leave out \":", tag, "\""));
  }
  return absl::NotFoundError(
      absl::StrCat(repository, " has no GGUF file for ", tag, "; it has ", ListGgufTags(files)));
}

std::string ListGgufTags(const std::vector<std::string>& files) {
  std::set<std::string> tags;
  for (const auto& [stem, file] : GgufModelsAmong(files)) {
    tags.insert(stem.substr(stem.find_last_of("-./") + 1));
  }
  return absl::StrJoin(tags, ", ");
}

}  // namespace tandem
