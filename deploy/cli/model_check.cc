#include "deploy/cli/model_check.h"

#include "absl/status/status_macros.h"
#include "engine/checkpoint/quantization.h"
#include "engine/load.h"
#include "kernels/idle_backend.h"
#include "proto/model_files/gguf/file_names.h"
#include "proto/model_files/hub_cache.h"

namespace tandem {
namespace {

// Goes through the whole of loading, so that what is refused here and by a worker cannot differ.
absl::Status PlanWithoutWeights(const std::filesystem::path& model, LoadOptions options) {
  IdleBackend backend;
  options.synthetic_weights = true;
  return PlanModel(model, backend, options, /*ranks=*/1).status();
}

}  // namespace

absl::Status CheckSupported(const std::filesystem::path& model) {
  if (IsGgufFile(model)) {
    RETURN_IF_ERROR(PlanWithoutWeights(model, {}));
    return ReadTextFile(model / kTokenizerFile).status();
  }
  if (!IsDrafterOnly(model)) return PlanWithoutWeights(model, {});
  ASSIGN_OR_RETURN(const Config config, Config::Read(model / kConfigFile));
  return Quantization::Read(config).status();
}

absl::Status CheckHasMtp(const std::filesystem::path& model) {
  return PlanWithoutWeights(model, {.drafts_with_mtp = true});
}

absl::Status CheckDrafterFits(const std::filesystem::path& drafter,
                              const std::filesystem::path& target) {
  return PlanWithoutWeights(target, {.draft = drafter});
}

}  // namespace tandem
