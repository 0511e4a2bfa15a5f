#include "engine/load.h"

#include <algorithm>

#include "absl/crc/crc32c.h"
#include "absl/status/status_macros.h"
#include "engine/dry_run.h"
#include "engine/numeric_class.h"
#include "engine/parallel/planned_group.h"
#include "engine/probe.h"

namespace tandem {

absl::StatusOr<LoadedEngine> LoadEngine(const std::filesystem::path& folder,
                                        const std::shared_ptr<Backend>& backend,
                                        const LoadOptions& options) {
  ASSIGN_OR_RETURN(LoadedModel weights, LoadWeights(folder, *backend, options));
  ASSIGN_OR_RETURN(const std::vector<uint64_t> capturing,
                   options.ranks->Exchange(options.capture.active() ? 1 : 0));
  if (std::ranges::max(capturing) > 0) backend->DisableGraphs();

  const auto model = std::make_shared<const LoadedModel>(std::move(weights));
  absl::crc32c_t probe{0};
  if (backend->needs_warm_up()) {
    ASSIGN_OR_RETURN(probe, ProbePrefill(backend, options.ranks, model, probe));
  }
  LoadedEngine loaded;
  ASSIGN_OR_RETURN(loaded.engine, Engine::Create(backend, options.ranks, model, options.limits));
  ASSIGN_OR_RETURN(probe, ProbeDecode(*loaded.engine, probe));
  loaded.numeric_class = NameNumericClass(*backend, model->matrix_types, options.fp8_cache, probe);
  loaded.engine->AllowReplacing(options);
  return loaded;
}

absl::StatusOr<ModelPlan> PlanModel(const std::filesystem::path& folder, Backend& backend,
                                    const LoadOptions& options, int ranks, int stages) {
  LoadOptions planned = options;
  planned.stages.clear();
  planned.ranks = std::make_shared<PlannedGroup>(ranks, stages);
  ASSIGN_OR_RETURN(const LoadedModel counted, CountWeights(folder, backend, planned));
  ASSIGN_OR_RETURN(std::vector<Operation> operations, ListOperations(counted));
  return ModelPlan{counted.architecture, counted.weights, counted.sizes, std::move(operations),
                   counted.stages};
}

}  // namespace tandem
