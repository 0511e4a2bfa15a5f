#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "engine/engine.h"
#include "proto/model_files/model_identity.h"
#include "worker/versions/load_attempt.h"
#include "worker/versions/updates_folder.h"

namespace tandem {

// Knows which weights an engine has, and replaces them by a catalog's. For the scheduler's thread.
class WeightStore {
 public:
  // `engine` and `updates` must outlive it. `identity` is that of the model in `first_folder`.
  WeightStore(Engine& engine, const UpdatesFolder& updates, std::filesystem::path first_folder,
              ModelIdentity identity)
      : engine_(engine),
        updates_(updates),
        first_folder_(std::move(first_folder)),
        first_hash_(identity.weights),
        identity_(std::move(identity)) {}

  const ModelIdentity& identity() const { return identity_; }
  const std::string& first_hash() const { return first_hash_; }

  // Checks those of `checks` that are new, and forgets all that is neither there nor in `catalog`.
  void Want(const v1::Catalog& catalog, const std::map<uint64_t, v1::ModelVersion>& checks);
  // The weights that should take the place of the present ones, if any.
  std::optional<v1::ModelVersion> Due(const v1::Catalog& catalog) const;
  // Returns the engine's new numeric class, or nothing if it has kept its weights.
  std::optional<std::string> Replace(const v1::ModelVersion& version);

  void AddResults(v1::Holdings& holdings) const;

 private:
  // Finds the folder, and refuses what its config and its headers show to be wrong.
  absl::StatusOr<UpdatesFolder::Found> Check(const v1::ModelVersion& version) const;
  absl::StatusOr<v1::ModelVersion> Load(v1::ModelVersion version, std::string& numeric_class);

  Engine& engine_;
  const UpdatesFolder& updates_;
  const std::filesystem::path first_folder_;
  const std::string first_hash_;
  ModelIdentity identity_;                    // The first settings, with the present weights.
  std::map<uint64_t, LoadAttempt> attempts_;  // By id. The first weights have the id 0.
};

}  // namespace tandem
