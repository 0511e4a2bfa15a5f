#pragma once

// What a model's passes take, as ones that compute nothing show. The weights need not have
// been read.

#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine_info.h"
#include "engine/loaded_model.h"
#include "kernels/fast_kernels.h"

namespace tandem {

// The most columns of scratch that any pass of the model or its drafter takes at once.
absl::StatusOr<int> MeasureScratch(const LoadedModel& model);

// Its products, experts and attention, one of each name.
absl::StatusOr<std::vector<Operation>> ListOperations(const LoadedModel& model);

absl::StatusOr<ExpertLayout> FindExpertLayout(const LoadedModel& model);

}  // namespace tandem
