#pragma once

#include "absl/status/status.h"
#include "engine/memory_plan.h"
#include "engine/model_sizes.h"
#include "engine/step.h"

namespace tandem {

// For a step that came from another process: fails unless it stays within the memory of `plan`.
absl::Status CheckStep(const Step& step, const MemoryPlan& plan, const ModelSizes& sizes);

}  // namespace tandem
