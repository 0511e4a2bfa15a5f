// The calls of Engine that put other weights in the place of its own.

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/engine.h"
#include "engine/load.h"
#include "engine/numeric_class.h"
#include "engine/probe.h"

namespace tandem {

// How the first weights were loaded, and what all later ones must have in common with them.
struct Engine::Origin {
  absl::Status CheckFits(const LoadedModel& other) const {
    if (other.weights.parameters != parameters) {
      return absl::InvalidArgumentError(absl::StrCat(
          "it has ", other.weights.parameters, " parameters where the served model has ",
          parameters, "; a model of another shape needs a restart"));
    }
    if (other.sizes == sizes && other.adaptable == adaptable) return absl::OkStatus();
    return absl::InvalidArgumentError(
        "its matrices are stacked or quantised otherwise than the served model's, which needs a "
        "restart");
  }

  LoadOptions options;
  uint64_t parameters;
  ModelSizes sizes;
  std::vector<AdaptableProduct> adaptable;
};

void Engine::AllowReplacing(const LoadOptions& options) {
  const LoadedModel& model = runner_->model();
  auto origin =
      std::make_shared<Origin>(options, model.weights.parameters, model.sizes, model.adaptable);
  origin->options.on_read = [runner = runner_.get()](uint64_t) { runner->CountProgress(); };
  origin->options.finite_only = true;
  origin->options.config = model.config;
  origin->options.stages.clear();
  for (const StageShare& share : model.stages) origin->options.stages.push_back(share.sizes.stage);
  origin_ = std::move(origin);
}

absl::StatusOr<size_t> Engine::MeasureWeights(const std::filesystem::path& folder) const {
  if (origin_ == nullptr) {
    return absl::FailedPreconditionError("only an engine from LoadEngine can replace its weights");
  }
  ASSIGN_OR_RETURN(const LoadedModel counted,
                   CountWeights(folder, runner_->backend(), origin_->options));
  RETURN_IF_ERROR(origin_->CheckFits(counted)).SetPrepend() << folder.string() << ": ";
  return counted.weights.bytes;
}

absl::StatusOr<LoadedModel> Engine::ReadWeights(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const size_t bytes, MeasureWeights(folder));
  const size_t free_bytes = backend().FreeMemory() / origin_->options.limits.memory_sharers;
  if (bytes > free_bytes) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "new weights load beside the old ones, and take ", bytes >> 20, " MiB, but only ",
        free_bytes >> 20, " are free without the cache; restart with them instead"));
  }
  ASSIGN_OR_RETURN(LoadedModel model, LoadWeights(folder, backend(), origin_->options));
  // The files may have been replaced since they were measured.
  RETURN_IF_ERROR(origin_->CheckFits(model)).SetPrepend() << folder.string() << ": ";
  return model;
}

absl::Status Engine::AgreeOnHash(const std::filesystem::path& folder, WeightsHash weights_hash) {
  Communicator& ranks = *runner_->ranks();
  const absl::StatusOr<std::string> own = weights_hash();
  RETURN_IF_ERROR(ranks.Agree(own.status()));
  ASSIGN_OR_RETURN(const std::vector<std::string> hashes, ranks.ExchangeText(*own));
  for (int rank = 1; rank < std::ssize(hashes) && !origin_->options.synthetic_weights; ++rank) {
    if (hashes[rank] == hashes[0]) continue;
    return absl::AbortedError(absl::StrCat("rank ", rank, " has other weights in ", folder.string(),
                                           " than rank 0; write them whole on every host first"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Engine::TryWeights(const std::filesystem::path& folder,
                                               WeightsHash weights_hash) {
  Communicator& ranks = *runner_->ranks();
  absl::StatusOr<LoadedModel> read = ReadWeights(folder);
  RETURN_IF_ERROR(ranks.Agree(read.status()));
  const auto model = std::make_shared<const LoadedModel>(*std::move(read));
  const absl::StatusOr<absl::crc32c_t> probe =
      ProbeApart(runner_->shared_backend(), runner_->ranks(), model, info().context_length);
  RETURN_IF_ERROR(ranks.Agree(probe.status())).SetPrepend() << folder.string() << ": ";
  RETURN_IF_ERROR(AgreeOnHash(folder, weights_hash));
  runner_->UseModel(model);
  return NameNumericClass(backend(), model->matrix_types, origin_->options.fp8_cache, *probe);
}

absl::StatusOr<std::string> Engine::ReplaceWeights(const std::filesystem::path& folder,
                                                   WeightsHash weights_hash) {
  RETURN_IF_ERROR(CheckNoneInFlight());
  if (!cache_.unused()) {
    return absl::FailedPreconditionError("weights cannot be replaced while the cache is in use");
  }
  if (relay_) {
    RETURN_IF_ERROR(relay_->ReplaceWeights(folder));
  }
  draws_ = 0;
  runner_->ReleaseMemory();
  absl::StatusOr<std::string> numeric_class = TryWeights(folder, weights_hash);
  if (const absl::Status taken = runner_->TakeMemory(); !taken.ok()) return Abandon(taken);
  return numeric_class;
}

}  // namespace tandem
