#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/draft/capture.h"
#include "engine/engine.h"
#include "engine/loaded_model.h"
#include "kernels/fast_kernels.h"

namespace tandem {

struct LoadOptions {
  bool has_drafter() const { return drafts_with_mtp || !draft.empty(); }

  EngineLimits limits;
  std::optional<DType> matrix_type;  // Unset keeps each matrix as it is stored.
  std::shared_ptr<Communicator> ranks = std::make_shared<Communicator>();
  bool fp8_cache = false;  // Rounds the KV cache to FP8, which is a numeric class of its own.
  bool synthetic_weights = false;  // Makes the weights up, so that config.json is all it reads.
  std::filesystem::path draft;     // The folder of a DSpark drafter, if any.
  bool drafts_with_mtp = false;    // With the model's own multi-token prediction layer instead.
  DraftCapture capture;
  // If set, it is told how many values are about to be read. They add up to a plan's parameters.
  std::function<void(uint64_t values)> on_read;
  bool finite_only = false;  // Refuses a tensor of floats that holds a NaN or an infinity.
  std::shared_ptr<const Config> config;  // If set, it stands in for the model's config.json.
  // The layers of each of the ranks' pipeline stages. Empty balances their bytes.
  std::vector<Stage> stages;
};

struct LoadedEngine {
  std::unique_ptr<Engine> engine;
  // Engines of one model give equal bits if these are equal. Only the first rank's is meaningful.
  std::string numeric_class;
};

// Loads a Hugging Face model folder onto `backend`.
absl::StatusOr<LoadedEngine> LoadEngine(const std::filesystem::path& folder,
                                        const std::shared_ptr<Backend>& backend,
                                        const LoadOptions& options = {});

// The first half of LoadEngine: the weights, without a cache. `backend` must outlive the result.
absl::StatusOr<LoadedModel> LoadWeights(const std::filesystem::path& folder, Backend& backend,
                                        const LoadOptions& options);

// LoadWeights that checks the files' headers, but reads no values and allocates nothing.
absl::StatusOr<LoadedModel> CountWeights(const std::filesystem::path& folder, Backend& backend,
                                         const LoadOptions& options);

// What the leader would hold of a model.
struct ModelPlan {
  std::string architecture;
  WeightTotals weights;
  ModelSizes sizes;
  std::vector<Operation> operations;
  std::vector<StageShare> stages;  // From the first layers to the leader's.
};

// Goes through loading as the leader of `stages` stages of `ranks` ranks, but reads no values and
// allocates nothing on `backend`. It fails if the model cannot be split so. The ranks and the
// stages of `options` are not used.
absl::StatusOr<ModelPlan> PlanModel(const std::filesystem::path& folder, Backend& backend,
                                    const LoadOptions& options, int ranks, int stages = 1);

}  // namespace tandem
