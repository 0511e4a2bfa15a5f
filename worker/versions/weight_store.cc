#include "worker/versions/weight_store.h"

#include <thread>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/versions/same_settings.h"

namespace tandem {

void WeightStore::Want(const v1::Catalog& catalog,
                       const std::map<uint64_t, v1::ModelVersion>& checks) {
  std::erase_if(attempts_, [&](const auto& attempt) {
    const uint64_t id = attempt.first;
    return !checks.contains(id) && id != catalog.weights().id() &&
           id != catalog.next_weights().id();
  });
  for (const auto& [id, version] : checks) {
    if (attempts_.contains(id)) continue;
    const auto check = [&]() -> absl::StatusOr<v1::ModelVersion> {
      ASSIGN_OR_RETURN(const UpdatesFolder::Found found, Check(version));
      v1::ModelVersion checked = version;
      checked.set_path(found.relative);
      return checked;
    };
    attempts_.try_emplace(id, version, check());
  }
}

std::optional<v1::ModelVersion> WeightStore::Due(const v1::Catalog& catalog) const {
  if (catalog.has_next_weights()) {
    const auto tried = attempts_.find(catalog.next_weights().id());
    if (tried == attempts_.end()) return catalog.next_weights();
    if (tried->second.ok()) return std::nullopt;
  }
  const std::string& hash = catalog.has_weights() ? catalog.weights().hash() : first_hash_;
  if (hash == identity_.weights) return std::nullopt;
  v1::ModelVersion wanted = catalog.weights();
  wanted.set_hash(hash);
  const auto tried = attempts_.find(wanted.id());
  const bool failed_lately =
      tried != attempts_.end() && !tried->second.ok() && !tried->second.ShouldRepeat(wanted);
  return failed_lately ? std::nullopt : std::optional(wanted);
}

std::optional<std::string> WeightStore::Replace(const v1::ModelVersion& version) {
  std::string numeric_class;
  const absl::StatusOr<v1::ModelVersion> loaded = Load(version, numeric_class);
  attempts_.insert_or_assign(version.id(), LoadAttempt(version, loaded));
  if (!loaded.ok()) return std::nullopt;
  identity_.weights = loaded->hash();
  LOG(INFO) << "the weights now have the hash " << identity_.weights;
  return numeric_class;
}

void WeightStore::AddResults(v1::Holdings& holdings) const {
  for (const auto& [id, attempt] : attempts_) *holdings.add_weights() = attempt.result();
}

absl::StatusOr<UpdatesFolder::Found> WeightStore::Check(const v1::ModelVersion& version) const {
  if (version.id() == 0) return UpdatesFolder::Found{first_folder_};
  ASSIGN_OR_RETURN(UpdatesFolder::Found found, updates_.Find(version.path()));
  // This reads only the settings.
  ASSIGN_OR_RETURN(const ModelIdentity update, ModelIdentity::OfSynthetic(found.folder));
  RETURN_IF_ERROR(CheckSameSettings(identity_.settings, update.settings));
  RETURN_IF_ERROR(engine_.CheckWeights(found.folder));
  return found;
}

// As at a start, the files are hashed while they load.
absl::StatusOr<v1::ModelVersion> WeightStore::Load(v1::ModelVersion version,
                                                   std::string& numeric_class) {
  ASSIGN_OR_RETURN(const UpdatesFolder::Found found, Check(version));
  const std::string stamp = CheckpointStamp(found.folder);
  absl::StatusOr<ModelIdentity> identity;
  std::jthread hasher(
      [&](const std::stop_token& stop) { identity = ModelIdentity::Of(found.folder, stop); });
  const auto confirm = [&]() -> absl::StatusOr<std::string> {
    hasher.join();
    RETURN_IF_ERROR(identity.status());
    // A link may have been made meanwhile.
    if (version.id() != 0) {
      RETURN_IF_ERROR(updates_.Find(found.relative).status());
    }
    if (identity->weights.empty() || CheckpointStamp(found.folder) != stamp) {
      return absl::AbortedError(
          absl::StrCat("the files in ", found.folder.string(), " changed while they were loaded"));
    }
    RETURN_IF_ERROR(CheckHashIsWanted(version, identity->weights));
    return identity->weights;
  };
  ASSIGN_OR_RETURN(numeric_class, engine_.ReplaceWeights(found.folder, confirm));
  version.set_hash(identity->weights);
  return version;
}

}  // namespace tandem
