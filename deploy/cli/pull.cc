#include "deploy/cli/pull.h"

#include <iostream>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "deploy/cli/cache_files.h"
#include "deploy/cli/hub.h"
#include "deploy/cli/model_check.h"
#include "deploy/cli/snapshot_writer.h"
#include "engine/adapters/lora_config.h"
#include "proto/model_files/adapter_folder.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/model_files/gguf/header.h"
#include "proto/model_files/hub_cache.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<HubFile> Require(const HubListing& listing, std::string_view name,
                                const ModelReference& model) {
  const auto found = listing.files.find(name);
  if (found != listing.files.end()) return found->second;
  return absl::NotFoundError(absl::StrCat(model.name, " has no ", name, ", which Tandem needs"));
}

std::vector<std::string> NamesIn(const HubListing& listing) {
  std::vector<std::string> names;
  names.reserve(listing.files.size());
  for (const auto& [name, file] : listing.files) names.push_back(name);
  return names;
}

// The file of weights, or else their index.
absl::StatusOr<HubFile> FindWeights(const HubListing& listing, const ModelReference& model) {
  for (const std::string_view name : {kSingleWeightsFile, kWeightsIndexFile}) {
    if (listing.files.contains(name)) return Require(listing, name, model);
  }
  std::string_view instead;
  for (const auto& [name, file] : listing.files) {
    if (name.ends_with(".bin") || name.ends_with(".pth")) instead = ", only pickle files";
  }
  return absl::NotFoundError(absl::StrCat(model.name, " has no ", kSingleWeightsFile, " or ",
                                          kWeightsIndexFile, instead,
                                          "; choose a model published as safetensors"));
}

// The tokenizer and the optional files. The config must be in `snapshot`.
absl::StatusOr<std::vector<HubFile>> FindTextFiles(const HubListing& listing,
                                                   const ModelReference& model,
                                                   const fs::path& snapshot) {
  std::vector<HubFile> text;
  const auto is_listed = [&](std::string_view name) { return listing.files.contains(name); };
  const std::string_view tokenizer = ChooseTokenizerFile(is_listed);
  if (is_listed(tokenizer) || !IsDrafterOnly(snapshot)) {
    ASSIGN_OR_RETURN(text.emplace_back(), Require(listing, tokenizer, model));
  }
  for (const std::string_view name : kOptionalTextFiles) {
    if (is_listed(name) && name != tokenizer) text.push_back(listing.files.find(name)->second);
  }
  return text;
}

// Only the shards that the index names are fetched, and so no second copy of the weights, such as
// Mistral's consolidated.safetensors or the original/ and metal/ folders of gpt-oss.
absl::Status AddShards(const SnapshotWriter& writer, const HubListing& listing,
                       const ModelReference& model, const fs::path& snapshot) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ReadShardNames(snapshot / kWeightsIndexFile));
  std::vector<HubFile> shards;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(shards.emplace_back(), Require(listing, name, model));
  }
  return writer.Add(shards);
}

absl::Status SaveListing(const HubCache& cache, const HubListing& listing) {
  ListedFiles listed;
  for (const auto& [name, file] : listing.files) listed[name] = Sha256Of(file);
  return ReplaceFile(cache.Listing(listing.commit), FormatHubListing(listed));
}

absl::Status CheckBeforeWeights(const fs::path& text, const ModelReference& model) {
  RETURN_IF_ERROR(CheckSupported(text)).SetPrepend()
      << model.name << " cannot be served, so its weights are not downloaded: ";
  return absl::OkStatus();
}

absl::Status DownloadAdapter(const Hub& hub, const HubCache& cache, const HubListing& listing,
                             const ModelReference& model, ModelFiles files) {
  ASSIGN_OR_RETURN(const HubFile config, Require(listing, kAdapterConfigFile, model));
  ASSIGN_OR_RETURN(const HubFile weights, Require(listing, kAdapterWeightsFile, model));
  const SnapshotWriter writer(hub, cache, listing.commit);
  RETURN_IF_ERROR(writer.Add({config}));
  RETURN_IF_ERROR(SaveListing(cache, listing));
  if (files == ModelFiles::kText) return absl::OkStatus();
  const fs::path saved_config = cache.Snapshot(listing.commit) / kAdapterConfigFile;
  RETURN_IF_ERROR(LoraConfig::Read(saved_config).status()).SetPrepend()
      << model.name << " cannot be served, so its weights are not downloaded: ";
  return writer.Add({weights});
}

// Only names of our own choosing, and checked shard names, ever become paths.
absl::Status DownloadFolder(const Hub& hub, const HubCache& cache, const HubListing& listing,
                            const ModelReference& model, ModelFiles files) {
  const auto is_listed = [&](std::string_view name) { return listing.files.contains(name); };
  if (files == ModelFiles::kAdapter || HasOnlyAdapter(is_listed)) {
    return DownloadAdapter(hub, cache, listing, model, files);
  }
  const absl::StatusOr<HubFile> weights = FindWeights(listing, model);
  if (const std::string tags = ListGgufTags(NamesIn(listing)); !weights.ok() && !tags.empty()) {
    return absl::NotFoundError(absl::StrCat(model.name, " has GGUF files; name one as ", model.name,
                                            ":TAG, with one of ", tags));
  }
  if (files == ModelFiles::kAll) {
    RETURN_IF_ERROR(weights.status());
  }
  const SnapshotWriter writer(hub, cache, listing.commit);
  const fs::path snapshot = cache.Snapshot(listing.commit);
  // The config goes first and alone. A gated model hides its large files' hashes, and only
  // downloading a small one gives the hub's real refusal.
  ASSIGN_OR_RETURN(const HubFile config, Require(listing, kConfigFile, model));
  RETURN_IF_ERROR(writer.Add({config}));
  ASSIGN_OR_RETURN(const std::vector<HubFile> text, FindTextFiles(listing, model, snapshot));
  RETURN_IF_ERROR(writer.Add(text));
  RETURN_IF_ERROR(SaveListing(cache, listing));
  for (const std::string_view name : kOptionalTextFiles) {
    if (listing.files.contains(name)) continue;
    RETURN_IF_ERROR(ReplaceFile(cache.Absent(listing.commit) / name, ""));
  }
  if (files == ModelFiles::kText) return absl::OkStatus();

  RETURN_IF_ERROR(CheckBeforeWeights(snapshot, model));
  RETURN_IF_ERROR(writer.Add({*weights}));
  if (weights->name != kWeightsIndexFile) return absl::OkStatus();
  return AddShards(writer, listing, model, snapshot);
}

// Saves a GGUF file's header as `path`. Range requests bring at most twice that much of the file.
absl::Status DownloadHeader(Hub& hub, std::string_view commit, const HubFile& file,
                            const fs::path& path) {
  const auto extend = [&](std::string& bytes, size_t size) {
    const auto append = [&](int64_t /*offset*/, std::string_view more) {
      bytes += more;
      return absl::OkStatus();
    };
    return hub.Fetch(commit, file, std::ssize(bytes), static_cast<int64_t>(size), append);
  };
  if (file.size < 0) return absl::DataLossError("the hub gave a malformed size for " + file.name);
  ASSIGN_OR_RETURN(const GgufHeader header, GgufHeader::Read(file.name, file.size, extend));
  return ReplaceFile(path, header.bytes());
}

absl::Status DownloadGguf(Hub& hub, const HubCache& cache, const HubListing& listing,
                          const ModelReference& model, ModelFiles files) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ChooseGguf(NamesIn(listing), RepositoryOf(model.name), GgufTagOf(model.name)));
  const fs::path headers = cache.Headers(listing.commit);
  std::vector<HubFile> parts;
  for (const std::string& name : names) {
    ASSIGN_OR_RETURN(parts.emplace_back(), Require(listing, name, model));
    if (FileSize(headers / name) > 0) continue;
    RETURN_IF_ERROR(DownloadHeader(hub, listing.commit, parts.back(), headers / name));
  }
  RETURN_IF_ERROR(SaveListing(cache, listing));
  if (files == ModelFiles::kText) return absl::OkStatus();
  RETURN_IF_ERROR(CheckBeforeWeights(headers / names[0], model));
  return SnapshotWriter(hub, cache, listing.commit).Add(parts);
}

}  // namespace

absl::Status DownloadModel(const ModelReference& model, ModelFiles files) {
  ASSIGN_OR_RETURN(const HubCache cache, HubCache::Of(model));
  ASSIGN_OR_RETURN(Hub hub, Hub::Open(model));
  const absl::StatusOr<HubListing> listing = hub.List();
  if (absl::IsUnavailable(listing.status())) {
    return absl::UnavailableError(
        absl::StrCat(listing.status().message(),
                     "; check the network and HF_ENDPOINT, or give a model's folder"));
  }
  RETURN_IF_ERROR(listing.status());
  RETURN_IF_ERROR(GgufTagOf(model.name).empty() ? DownloadFolder(hub, cache, *listing, model, files)
                                                : DownloadGguf(hub, cache, *listing, model, files));
  // The revision's reference is written last, so that an update that fails leaves the older
  // snapshot in use.
  if (cache.Commit() == listing->commit || model.revision == listing->commit) {
    return absl::OkStatus();
  }
  if (files == ModelFiles::kText && cache.Find(ModelFiles::kAll).ok()) {
    PrintWarning("the cache has the weights of an older commit of " + model.name +
                 ", which stays in use; pull without --text-only to update it");
    return absl::OkStatus();
  }
  return ReplaceFile(cache.Ref(), listing->commit);
}

absl::Status Pull(ModelReference model, ModelFiles files) {
  while (model.name.ends_with('/')) model.name.pop_back();
  ASSIGN_OR_RETURN(const HubCache cache, HubCache::Of(model));
  if (!HubIsOffline()) {
    RETURN_IF_ERROR(DownloadModel(model, files));
  }
  const absl::StatusOr<fs::path> folder = cache.Find(files);
  if (HubIsOffline() && absl::IsNotFound(folder.status())) {
    return absl::NotFoundError(
        absl::StrCat(folder.status().message(), "; unset HF_HUB_OFFLINE to download ", model.name));
  }
  RETURN_IF_ERROR(folder.status());
  std::cout << folder->string() << '\n';
  return absl::OkStatus();
}

}  // namespace tandem
