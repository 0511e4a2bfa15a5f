#include "worker/identify.h"

#include "absl/strings/str_cat.h"

namespace tandem {

absl::StatusOr<ModelIdentity> IdentifyModel(const std::filesystem::path& folder,
                                            const LoadOptions& load, const std::stop_token& stop) {
  return load.synthetic_weights ? ModelIdentity::OfSynthetic(folder)
                                : ModelIdentity::Of(folder, stop);
}

absl::Status CheckUnchanged(const std::filesystem::path& folder, const std::string& stamp,
                            const ModelIdentity& identity) {
  if (!identity.weights.empty() && CheckpointStamp(folder) == stamp) return absl::OkStatus();
  return absl::AbortedError(
      absl::StrCat("the files in ", folder.string(),
                   " changed, or could not be read, while loading; start again"));
}

}  // namespace tandem
