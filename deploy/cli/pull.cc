#include "deploy/cli/pull.h"

#include <iostream>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "deploy/cli/cache_files.h"
#include "deploy/cli/hub.h"
#include "deploy/cli/model_check.h"
#include "deploy/cli/snapshot_writer.h"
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

// The file of weights, or else their index.
absl::StatusOr<HubFile> FindWeights(const HubListing& listing, const ModelReference& model) {
  for (const std::string_view name : {kSingleWeightsFile, kWeightsIndexFile}) {
    if (listing.files.contains(name)) return Require(listing, name, model);
  }
  std::string_view instead;
  for (const auto& [name, file] : listing.files) {
    if (name.ends_with(".gguf")) instead = ", only GGUF files";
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

// Only names of our own choosing, and checked shard names, ever become paths.
absl::Status DownloadFolder(const Hub& hub, const HubCache& cache, const HubListing& listing,
                            const ModelReference& model, ModelFiles files) {
  HubFile weights;
  if (files == ModelFiles::kAll) {
    ASSIGN_OR_RETURN(weights, FindWeights(listing, model));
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

  RETURN_IF_ERROR(CheckSupported(snapshot)).SetPrepend()
      << model.name << " cannot be served, so its weights are not downloaded: ";
  RETURN_IF_ERROR(writer.Add({weights}));
  if (weights.name != kWeightsIndexFile) return absl::OkStatus();
  return AddShards(writer, listing, model, snapshot);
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
  RETURN_IF_ERROR(DownloadFolder(hub, cache, *listing, model, files));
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
