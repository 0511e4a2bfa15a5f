#pragma once

// What a model's passes take, as ones that compute nothing show. The weights need not have
// been read.

#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine_info.h"
#include "engine/loaded_model.h"
#include "kernels/fast_kernels.h"

namespace tandem {

// Fills in the columns of scratch and of the Handoff, for a rank of the stage that `sizes` names.
// A stage has so many `ranks`.
absl::Status MeasureColumns(const LoadedModel& model, int ranks, ModelSizes& sizes);

// The products, experts and attention of all stages, one of each name.
absl::StatusOr<std::vector<Operation>> ListOperations(const LoadedModel& model);

absl::StatusOr<ExpertLayout> FindExpertLayout(const LoadedModel& model);

}  // namespace tandem
