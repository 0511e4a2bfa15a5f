#include "proto/model_files/hub_cache.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "proto/model_files/adapter_folder.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

// The folders in which huggingface_hub and Tandem keep their listings of a commit's files. They are
// apart because ours, though of the same format, lack what huggingface_hub needs to download.
constexpr char kTheirListings[] = "trees";
constexpr char kOurListings[] = ".listings";
constexpr char kGgufHeaders[] = ".headers";

bool IsFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored);
}

absl::Status RequireFile(const fs::path& snapshot, std::string_view name) {
  if (IsFile(snapshot / name)) return absl::OkStatus();
  return absl::NotFoundError(absl::StrCat(snapshot.string(), " lacks ", name));
}

// A whole model's weights may be listed and not yet downloaded.
bool IsAdapterSnapshot(const fs::path& snapshot) {
  if (!IsAdapterOnly(snapshot)) return false;
  const std::optional<ListedFiles> listing = ReadHubListing(snapshot);
  return !listing || HasOnlyAdapter([&](std::string_view name) { return listing->contains(name); });
}

}  // namespace

std::string_view ChooseTokenizerFile(absl::FunctionRef<bool(std::string_view name)> has) {
  for (const std::string_view name : {kTokenizerFile, kTiktokenFile, kTekkenFile}) {
    if (has(name)) return name;
  }
  return kTokenizerFile;
}

bool IsDrafterOnly(const fs::path& folder) {
  const Json config = ReadJsonObject(folder / kConfigFile).value_or(Json::object());
  return config.value("speculators_model_type", Json()) == "dspark" ||
         absl::StrContains(config.value("architectures", Json()).dump(), "DSpark");
}

std::optional<std::string> FirstVariable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return std::nullopt;
}

fs::path ExpandHome(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t slash = std::min(path.find('/'), path.size());
  const std::string user = path.substr(1, slash - 1);
  if (const auto home = FirstVariable({"HOME"}); home && user.empty()) {
    return *home + path.substr(slash);
  }
  const passwd* entry = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
  return entry == nullptr ? path : entry->pw_dir + path.substr(slash);
}

fs::path HubHome() {
  if (const auto home = FirstVariable({"HF_HOME"})) return ExpandHome(*home);
  return ExpandHome(FirstVariable({"XDG_CACHE_HOME"}).value_or("~/.cache")) / "huggingface";
}

bool HubIsOffline() {
  const std::string value =
      absl::AsciiStrToLower(FirstVariable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}).value_or(""));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

bool IsFileName(std::string_view name) {
  return !name.empty() && name != "." && name != ".." &&
         std::ranges::none_of(name, [](char c) { return c == '/' || absl::ascii_iscntrl(c); });
}

std::string RepositoryOf(std::string_view name) {
  return std::string(name.substr(0, name.find(':')));
}

std::string GgufTagOf(std::string_view name) {
  const size_t colon = name.find(':');
  return colon == name.npos ? "" : std::string(name.substr(colon + 1));
}

bool IsHubName(std::string_view name) {
  if (name.ends_with(':')) return false;
  const std::vector<std::string> parts = absl::StrSplit(RepositoryOf(name), '/');
  return parts.size() <= 2 && std::ranges::all_of(parts, [](std::string_view part) {
           return !part.empty() && part.front() != '.' && part.front() != '-' &&
                  !absl::StrContains(part, "--") && std::ranges::all_of(part, [](char c) {
                    return absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
                  });
         });
}

bool IsHash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

absl::StatusOr<std::vector<std::string>> ReadShardNames(const fs::path& index) {
  ASSIGN_OR_RETURN(const std::set<std::string> names, ReadWeightsIndex(index));
  for (const std::string& name : names) {
    if (!IsFileName(name) || !name.ends_with(".safetensors")) {
      return absl::InvalidArgumentError(
          absl::StrCat(index.string(), " names \"", absl::CHexEscape(name),
                       "\", which is not a safetensors file beside it"));
    }
  }
  return std::vector<std::string>(names.begin(), names.end());
}

std::optional<fs::path> SnapshotOf(const fs::path& model) {
  const auto is_snapshot = [](const fs::path& folder) {
    const fs::path kind = folder.parent_path().filename();
    return IsHash(folder.filename().string(), 40) && (kind == "snapshots" || kind == kGgufHeaders);
  };
  const bool gguf = IsGgufFile(model);
  std::error_code ignored;
  fs::path folder = fs::canonical(gguf ? model.parent_path() : model, ignored);
  while (gguf && folder.has_relative_path() && !is_snapshot(folder)) folder = folder.parent_path();
  return is_snapshot(folder) ? std::optional(folder) : std::nullopt;
}

std::optional<std::string> SnapshotCommit(const fs::path& folder) {
  const std::optional<fs::path> snapshot = SnapshotOf(folder);
  return snapshot ? std::optional(snapshot->filename().string()) : std::nullopt;
}

std::optional<ListedFiles> ReadHubListing(const fs::path& snapshot) {
  const fs::path model = snapshot.parent_path().parent_path();
  const std::string commit = snapshot.filename();
  if (!IsHash(commit, 40)) return std::nullopt;
  for (const char* folder : {kOurListings, kTheirListings}) {
    const absl::StatusOr<Json> listing = ReadJsonObject(model / folder / (commit + ".json"));
    if (!listing.ok() || listing->value("format_version", Json()) != 1) continue;
    if (!listing->contains("files")) continue;
    ListedFiles files;
    for (const auto& [name, file] : listing->at("files").items()) {
      const auto sha256 = file.find("lfs_sha256");
      const bool large = sha256 != file.end() && sha256->is_string();
      files[name] = large ? sha256->get<std::string>() : "";
    }
    return files;
  }
  return std::nullopt;
}

std::string FormatHubListing(const ListedFiles& files) {
  nlohmann::json entries = nlohmann::json::object();
  for (const auto& [name, sha256] : files) entries[name]["lfs_sha256"] = sha256;
  return nlohmann::json{{"format_version", 1}, {"files", entries}}.dump();
}

absl::StatusOr<HubCache> HubCache::Of(const ModelReference& model) {
  if (!IsHubName(model.name)) {
    return absl::InvalidArgumentError(
        absl::StrCat("\"", model.name, "\" is not a hub name such as Qwen/Qwen3-0.6B"));
  }
  for (const std::string_view part : absl::StrSplit(model.revision, '/')) {
    if (!IsFileName(part)) {
      return absl::InvalidArgumentError(
          absl::StrCat("--revision \"", model.revision, "\" is not a branch, tag or commit"));
    }
  }
  const auto chosen = FirstVariable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"});
  std::error_code error;
  const fs::path root = fs::absolute(chosen ? ExpandHome(*chosen) : HubHome() / "hub", error);
  if (error) return absl::ErrnoToStatus(error.value(), "cannot find the Hugging Face cache");
  const std::string name = absl::StrReplaceAll(RepositoryOf(model.name), {{"/", "--"}});
  return HubCache(root / ("models--" + name), model);
}

fs::path HubCache::Lock(std::string_view hash) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / absl::StrCat(hash, ".lock");
}

fs::path HubCache::Headers(std::string_view commit) const {
  return folder_ / kGgufHeaders / commit;
}

fs::path HubCache::Listing(std::string_view commit) const {
  return folder_ / kOurListings / absl::StrCat(commit, ".json");
}

std::optional<std::string> HubCache::Commit() const {
  std::string commit = model_.revision;
  if (!IsHash(commit, 40)) commit = absl::StripAsciiWhitespace(ReadTextFile(Ref()).value_or(""));
  return IsHash(commit, 40) ? std::optional(commit) : std::nullopt;
}

absl::StatusOr<fs::path> HubCache::Find(ModelFiles files) const {
  const std::optional<std::string> commit = Commit();
  if (!commit) {
    return absl::NotFoundError(
        absl::StrCat(folder_.string(), " has no revision ", model_.revision));
  }
  if (!GgufTagOf(model_.name).empty()) return FindGguf(*commit, files);
  fs::path snapshot = Snapshot(*commit);
  if (files == ModelFiles::kAdapter || IsAdapterSnapshot(snapshot)) {
    RETURN_IF_ERROR(RequireFile(snapshot, kAdapterConfigFile));
    if (files == ModelFiles::kText) return snapshot;
    RETURN_IF_ERROR(RequireFile(snapshot, kAdapterWeightsFile));
    return snapshot;
  }
  RETURN_IF_ERROR(RequireFile(snapshot, kConfigFile));
  if (!IsDrafterOnly(snapshot)) {
    const auto has = [&](std::string_view name) { return IsFile(snapshot / name); };
    RETURN_IF_ERROR(RequireFile(snapshot, ChooseTokenizerFile(has)));
  }
  if (files == ModelFiles::kText || IsFile(snapshot / kSingleWeightsFile)) return snapshot;
  if (!IsFile(snapshot / kWeightsIndexFile)) return RequireFile(snapshot, kSingleWeightsFile);
  ASSIGN_OR_RETURN(const auto shards, ReadShardNames(snapshot / kWeightsIndexFile));
  for (const std::string& shard : shards) RETURN_IF_ERROR(RequireFile(snapshot, shard));
  return snapshot;
}

absl::StatusOr<fs::path> HubCache::FindGguf(const std::string& commit, ModelFiles files) const {
  const fs::path snapshot = Snapshot(commit);
  std::vector<std::string> names;
  if (const std::optional<ListedFiles> listing = ReadHubListing(snapshot)) {
    for (const auto& [name, sha256] : *listing) names.push_back(name);
  } else {
    std::error_code ignored;
    for (const auto& entry : fs::recursive_directory_iterator(snapshot, ignored)) {
      names.push_back(entry.path().lexically_relative(snapshot));
    }
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> parts,
                   ChooseGguf(names, snapshot.string(), GgufTagOf(model_.name)));
  const auto require_parts = [&](const fs::path& folder) -> absl::StatusOr<fs::path> {
    for (const std::string& part : parts) RETURN_IF_ERROR(RequireFile(folder, part));
    return folder / parts.front();
  };
  absl::StatusOr<fs::path> whole = require_parts(snapshot);
  return whole.ok() || files == ModelFiles::kAll ? whole : require_parts(Headers(commit));
}

bool HubCache::KnowsOptionalFiles(const fs::path& snapshot) const {
  if (!GgufTagOf(model_.name).empty()) return true;
  const std::optional<ListedFiles> listing = ReadHubListing(snapshot);
  return std::ranges::all_of(kOptionalTextFiles, [&](std::string_view name) {
    if (listing && !listing->contains(name)) return true;
    return IsFile(snapshot / name) || IsFile(Absent(snapshot.filename().string()) / name);
  });
}

}  // namespace tandem
