#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "router/dispatch/dispatcher.h"
#include "router/request/inference.h"

namespace tandem {

// Carries out an administrator's changes to what the cluster serves. Thread-safe.
class Updater {
 public:
  // That have been loaded while serving, and not unloaded.
  static constexpr int kMaxAdapters = 256;

  // `dispatcher` must outlive it. `folder` is --updates-dir; only workers read what is in it.
  Updater(Dispatcher& dispatcher, std::filesystem::path folder)
      : dispatcher_(dispatcher), folder_(std::move(folder)) {}

  // Waits until the change holds on every ready replica, and on all of their routers.
  absl::StatusOr<v1::UpdateResponse> Apply(const UpdateRequest& request);

 private:
  // These return the hash of what they loaded, if anything.
  absl::StatusOr<std::string> Run(const v1::LoadAdapterRequest& request);
  absl::StatusOr<std::string> Run(const v1::UnloadAdapterRequest& request);
  absl::StatusOr<std::string> Run(const v1::UpdateWeightsRequest& request);
  absl::StatusOr<std::string> Run(const v1::PauseRequest& request);
  absl::StatusOr<std::string> Run(const v1::ResumeRequest& request);

  // A version with a new id, and with `path` counted from the folder.
  absl::StatusOr<v1::ModelVersion> NewVersion(const std::string& path) const;
  // Waits for every replica's result of a trial. Fails unless all have succeeded alike.
  absl::StatusOr<v1::ModelVersion> AwaitTrial(uint64_t id);
  // Waits until the replicas have loaded the catalog's next weights, or have refused them.
  absl::StatusOr<std::string> AwaitWeights(uint64_t id);
  absl::Status SetPause(v1::Catalog::Pause pause);

  // Publishes the catalog as `edit` leaves it, and waits for that to settle. If another router's
  // change has crossed it, so that `holds` is false, it does so again.
  absl::Status ChangeCatalog(absl::FunctionRef<absl::Status(const Versions&, v1::Catalog&)> edit,
                             absl::FunctionRef<bool(const Versions&)> holds);
  // Waits until the replicas and their routers have the present catalog, or a later one.
  absl::Status AwaitSettled();

  Dispatcher& dispatcher_;
  const std::filesystem::path folder_;
};

}  // namespace tandem
