#pragma once

#include "absl/status/statusor.h"
#include "engine/loaded_model.h"

namespace tandem {

// The most columns of scratch that any pass of the model or its drafter takes at once. It goes
// through each kind of pass without computing anything, so the weights need not have been read.
absl::StatusOr<int> MeasureScratch(const LoadedModel& model);

}  // namespace tandem
