#include "proto/model_files/model_location.h"

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/model_files/adapter_folder.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/model_files/hub_cache.h"
#include "proto/model_files/other_formats.h"
#include "proto/runtime/logging.h"
#include "proto/runtime/process.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;

absl::Status RunPull(const ModelReference& model, ModelFiles files) {
  // Every flag is given, so that none comes from a TANDEM_* variable meant for this program.
  const Command pull{
      .program = "tandem",
      .arguments = {"pull", model.name, "--revision=" + model.revision,
                    files == ModelFiles::kText ? "--text-only=true" : "--text-only=false",
                    files == ModelFiles::kAdapter ? "--adapter=true" : "--adapter=false"}};
  const auto child = ChildProcess::Start(pull);
  absl::Status status = child.ok() ? (*child)->Wait() : child.status();
  if (status.ok()) return status;
  return {status.code(), absl::StrCat("cannot download ", model.name, ": ", status.message())};
}

absl::StatusOr<fs::path> LocateHubModel(const ModelReference& model, ModelFiles files,
                                        const Downloader& download) {
  ASSIGN_OR_RETURN(const HubCache cache, HubCache::Of(model));
  absl::StatusOr<fs::path> cached = cache.Find(files);
  if (HubIsOffline()) {
    if (!absl::IsNotFound(cached.status())) return cached;
    return absl::NotFoundError(
        absl::StrCat(model.name, " is neither a folder nor whole in the cache (",
                     cached.status().message(), "); unset HF_HUB_OFFLINE to download it"));
  }
  // Another program may have cached only some files, and a chat template must not go missing.
  if (cached.ok() && (files == ModelFiles::kAdapter || IsAdapterOnly(*cached) ||
                      cache.KnowsOptionalFiles(*cached)))
    return cached;
  // What is missing comes from the commit that is cached. Only `tandem pull` moves on to another.
  const std::string revision = cache.Commit().value_or(model.revision);
  absl::Status downloaded = download({model.name, revision}, files);
  if (downloaded.ok()) return cache.Find(files);
  if (!cached.ok() && revision == model.revision) return downloaded;
  if (!cached.ok()) {
    return absl::Status(downloaded.code(),
                        absl::StrCat(downloaded.message(), "; the cache has a part of commit ",
                                     revision, ", and `tandem pull` gets the newest instead"));
  }
  PrintWarning(absl::StrCat("using the cached files of ", model.name,
                            " without knowing if there are more: ", downloaded.message()));
  return cached;
}

}  // namespace

bool IsOnHub(std::string_view name) {
  while (name.ends_with('/')) name.remove_suffix(1);
  std::error_code ignored;
  // A missing model.gguf is a mistyped file, not a repository.
  return IsHubName(name) && !RepositoryOf(name).ends_with(".gguf") && !fs::exists(name, ignored);
}

absl::StatusOr<fs::path> LocateAdapter(std::string_view name) {
  return LocateModel({std::string(name)}, ModelFiles::kAdapter);
}

absl::StatusOr<fs::path> LocateModel(const ModelReference& model, ModelFiles files) {
  return LocateModel(model, files, RunPull);
}

absl::StatusOr<fs::path> LocateModel(const ModelReference& model, ModelFiles files,
                                     const Downloader& download) {
  std::string name = model.name;
  while (name.size() > 1 && name.back() == '/') name.pop_back();
  if (name.empty()) {
    return absl::InvalidArgumentError("the model's name is empty; give a folder or a hub name");
  }
  const fs::path path = ExpandHome(name);
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  const bool gguf = IsGgufFile(path);
  if (fs::is_directory(status) || gguf) {
    if (model.revision != ModelReference().revision) {
      return absl::InvalidArgumentError(absl::StrCat("--revision ", model.revision,
                                                     " applies to hub names, but ", name, " is a ",
                                                     gguf ? "file" : "folder"));
    }
    const bool has_config = IsAdapterFolder(path) || fs::exists(path / kConfigFile, error);
    const std::string hint =
        gguf || has_config || files == ModelFiles::kAdapter ? "" : OtherFormatHint(path);
    if (!hint.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(path.string(), " has no config.json", hint));
    }
    fs::path folder = fs::absolute(path, error);
    if (!error) return folder;
  } else if (IsOnHub(name)) {
    return LocateHubModel({name, model.revision}, files, download);
  }
  if (error) {
    return absl::ErrnoToStatus(
        error.value(),
        absl::StrCat("cannot open the model ", path.extension() == ".gguf" ? "file " : "folder ",
                     path.string()));
  }
  return absl::InvalidArgumentError(absl::StrCat(path.string(),
                                                 " is a file, but no GGUF file; give the folder "
                                                 "that holds config.json and safetensors weights",
                                                 HasOtherFormat(path) ? kGetSafetensors : ""));
}

}  // namespace tandem
