#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/model_files/model_location.h"
#include "proto/model_files/weight_files.h"

namespace tandem {

// The files of a model that Tandem reads, besides its weights.
inline constexpr std::string_view kConfigFile = "config.json";
inline constexpr std::string_view kTokenizerFile = "tokenizer.json";
// These two can stand in place of tokenizer.json.
inline constexpr std::string_view kTiktokenFile = "tiktoken.model";
inline constexpr std::string_view kTekkenFile = "tekken.json";
// Python files that define a family's chat format. Only their strings are read.
inline constexpr std::string_view kDeepSeekV32Encoder = "encoding/encoding_dsv32.py";
inline constexpr std::string_view kDeepSeekV4Encoder = "encoding/encoding_dsv4.py";
inline constexpr std::string_view kKimiK3Encoder = "encoding_k3.py";
inline constexpr auto kOptionalTextFiles = std::to_array<std::string_view>(
    {"generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
     "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja",
     kTekkenFile, kDeepSeekV32Encoder, kDeepSeekV4Encoder, kKimiK3Encoder, "hf_quant_config.json"});

// The first file of a tokenizer that a model `has`, or else tokenizer.json.
std::string_view ChooseTokenizerFile(absl::FunctionRef<bool(std::string_view name)> has);

// Whether the folder's config is that of a drafter that runs only beside a target, and so needs no
// tokenizer.
bool IsDrafterOnly(const std::filesystem::path& folder);

// The first of these environment variables that is set and not empty.
std::optional<std::string> FirstVariable(std::initializer_list<const char*> names);

// Replaces a leading `~` or `~user` with that home folder.
std::filesystem::path ExpandHome(const std::string& path);

// The folder of the token file and, by default, of the cache.
std::filesystem::path HubHome();

// Whether HF_HUB_OFFLINE forbids the network.
bool HubIsOffline();

// Whether `name` is NAME or OWNER/NAME in the hub's alphabet, with or without a GGUF file's :TAG.
bool IsHubName(std::string_view name);

// The parts of a hub name before and after its colon. The tag is empty if there is none.
std::string RepositoryOf(std::string_view name);
std::string GgufTagOf(std::string_view name);

// Whether `name` stays inside the folder that it is appended to.
bool IsFileName(std::string_view name);

// Whether `text` is `digits` lower-case hexadecimal digits.
bool IsHash(std::string_view text, size_t digits);

// ReadWeightsIndex for files that are to be downloaded, so each must be named as safetensors.
absl::StatusOr<std::vector<std::string>> ReadShardNames(const std::filesystem::path& index);

// The files of a commit on the hub: from the path to the SHA-256, which is empty for a small file.
using ListedFiles = std::map<std::string, std::string, std::less<>>;

// The snapshot in the cache that a model's folder is, or that its GGUF file lies in.
std::optional<std::filesystem::path> SnapshotOf(const std::filesystem::path& model);

// The commit of that snapshot.
std::optional<std::string> SnapshotCommit(const std::filesystem::path& folder);

// The listing that `tandem pull` or huggingface_hub has left for a snapshot in the cache, if any.
std::optional<ListedFiles> ReadHubListing(const std::filesystem::path& snapshot);

// The text of a listing, to be saved as HubCache::Listing.
std::string FormatHubListing(const ListedFiles& files);

// One model's part of the cache that huggingface_hub also uses. A snapshot holds links to blobs,
// which are named after their hashes.
class HubCache {
 public:
  // Fails if the name or the revision is malformed.
  static absl::StatusOr<HubCache> Of(const ModelReference& model);

  std::filesystem::path Ref() const { return folder_ / "refs" / model_.revision; }
  std::filesystem::path Blob(std::string_view hash) const { return folder_ / "blobs" / hash; }
  std::filesystem::path Lock(std::string_view hash) const;
  std::filesystem::path Snapshot(std::string_view commit) const {
    return folder_ / "snapshots" / commit;
  }
  // Holds an empty file for each file that the commit is known to lack.
  std::filesystem::path Absent(std::string_view commit) const {
    return folder_ / ".no_exist" / commit;
  }

  // Like a snapshot, but of GGUF files cut short after their headers, which are all that a router
  // or a plan reads.
  std::filesystem::path Headers(std::string_view commit) const;

  std::filesystem::path Listing(std::string_view commit) const;

  // The commit that the revision stands for in this cache, if it is known.
  std::optional<std::string> Commit() const;
  // The revision's snapshot if it has every required file; else NotFound, naming what is missing.
  // For a name with a tag it is the GGUF file, or for ModelFiles::kText perhaps only its header.
  absl::StatusOr<std::filesystem::path> Find(ModelFiles files) const;
  // Whether each optional file is either in `snapshot` or known not to exist.
  bool KnowsOptionalFiles(const std::filesystem::path& snapshot) const;

 private:
  HubCache(std::filesystem::path folder, ModelReference model)
      : folder_(std::move(folder)), model_(std::move(model)) {}

  absl::StatusOr<std::filesystem::path> FindGguf(const std::string& commit, ModelFiles files) const;

  std::filesystem::path folder_;
  ModelReference model_;
};

}  // namespace tandem
