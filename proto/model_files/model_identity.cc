#include "proto/model_files/model_identity.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/model_files/hub_cache.h"
#include "proto/model_files/weight_files.h"
#include "proto/model_files/weight_hashes.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

constexpr size_t kIdentityDigits = 32;

// The keys of config.json that are left out of a model's identity. Every other key counts, so that
// one that is new to us cannot pass unnoticed. The special tokens' ids matter to routers alone,
// whose fingerprint covers them.
constexpr auto kKeysWithoutEffect = std::to_array<std::string_view>(
    {"_name_or_path", "attention_dropout", "auto_map", "bos_token_id", "dtype", "eos_token_id",
     "initializer_range", "output_attentions", "output_hidden_states", "pad_token_id",
     "return_dict", "torch_dtype", "transformers.js_config", "transformers_version", "use_cache"});

// Writes 10000, 10000.0 and 1e4 alike.
std::string SpellSetting(const Json& value) {
  if (value.is_array()) {
    const auto append = [](std::string* out, const Json& item) { *out += SpellSetting(item); };
    return absl::StrCat("[", absl::StrJoin(value, ", ", append), "]");
  }
  if (!value.is_number_float()) return value.dump();
  const auto number = value.get<double>();
  if (!std::isfinite(number)) return absl::StrCat(number);
  const bool whole = number == std::floor(number) && std::abs(number) < 0x1p62;
  return whole ? absl::StrCat(static_cast<int64_t>(number)) : value.dump();
}

void AddSettings(const Json& object, const std::string& prefix,
                 std::map<std::string, std::string>& settings) {
  for (const auto& [key, value] : object.items()) {
    if (std::ranges::count(kKeysWithoutEffect, key) > 0) continue;
    if (value.is_object()) {
      AddSettings(value, absl::StrCat(prefix, key, "."), settings);
    } else {
      settings[prefix + key] = SpellSetting(value);
    }
  }
}

absl::StatusOr<ModelIdentity> ReadSettings(const fs::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadJsonObject(folder / kConfigFile));
  ModelIdentity identity;
  AddSettings(config, "", identity.settings);
  return identity;
}

std::string HashPairs(const std::map<std::string, std::string>& pairs) {
  std::string text;
  for (const auto& [key, value] : pairs) {
    absl::StrAppend(&text, key.size(), " ", key, value.size(), " ", value);
  }
  return Sha256(text).substr(0, kIdentityDigits);
}

absl::StatusOr<std::vector<fs::path>> WeightPaths(const fs::path& folder) {
  if (IsGgufFile(folder)) return GgufParts(folder);
  ASSIGN_OR_RETURN(const std::set<std::string> names, ListWeightFiles(folder));
  std::vector<fs::path> paths;
  paths.reserve(names.size());
  for (const std::string& name : names) paths.emplace_back(folder / name);
  return paths;
}

// Of the many models in a repository of GGUF files, only this one's parts count.
void AddListedGgufParts(const fs::path& file, ModelIdentity& identity) {
  const std::optional<fs::path> snapshot = SnapshotOf(file);
  if (!snapshot) return;
  ListedFiles listed = ReadHubListing(*snapshot).value_or(ListedFiles());
  std::error_code ignored;
  const fs::path inside = fs::relative(file.parent_path(), *snapshot, ignored);
  for (const fs::path& part : GgufParts(file.filename())) {
    const std::string& sha256 = listed[(inside / part).lexically_normal()];
    if (!sha256.empty()) identity.files[part] = sha256;
  }
}

absl::Status AddWeights(const fs::path& folder, const std::stop_token& stop,
                        ModelIdentity& identity) {
  ASSIGN_OR_RETURN(const std::vector<fs::path> paths, WeightPaths(folder));
  for (const fs::path& path : paths) {
    if (FileStamp(path).empty()) return absl::NotFoundError(path.string());
  }
  ASSIGN_OR_RETURN(const std::vector<WeightFileHashes> files, HashWeightFiles(paths, stop));
  std::map<std::string, std::string> tensors;
  for (size_t i = 0; i < files.size(); ++i) {
    identity.files[paths[i].filename()] = files[i].sha256;
    // If two files have a tensor of one name, the later file wins, as it does in the loader.
    for (const auto& [name, hash] : files[i].tensors) tensors[name] = hash;
  }
  identity.weights = HashPairs(tensors);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ModelIdentity> ModelIdentity::Of(const fs::path& folder,
                                                const std::stop_token& stop) {
  ASSIGN_OR_RETURN(ModelIdentity identity, ReadSettings(folder));
  // A router needs no weights, and a worker's loader explains what is wrong with them.
  if (AddWeights(folder, stop, identity).ok()) return identity;
  if (IsGgufFile(folder)) {
    AddListedGgufParts(folder, identity);
    return identity;
  }
  for (const auto& [name, sha256] : ReadHubListing(folder).value_or(ListedFiles())) {
    if (name.ends_with(".safetensors") && !sha256.empty()) identity.files[name] = sha256;
  }
  return identity;
}

absl::StatusOr<ModelIdentity> ModelIdentity::OfSynthetic(const fs::path& folder) {
  ASSIGN_OR_RETURN(ModelIdentity identity, ReadSettings(folder));
  identity.weights = "synthetic";
  return identity;
}

std::string ModelIdentity::hash() const {
  return HashPairs({{"settings", HashPairs(settings)}, {"weights", weights}});
}

std::string CheckpointStamp(const fs::path& folder) {
  std::string stamp = FileStamp(folder / kConfigFile);
  for (const fs::path& path : WeightPaths(folder).value_or(std::vector<fs::path>())) {
    absl::StrAppend(&stamp, "\n", FileStamp(path));
  }
  return stamp;
}

}  // namespace tandem
