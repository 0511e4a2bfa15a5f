#pragma once

// What can be said of a model without loading it.

#include <cstddef>
#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "engine/load.h"

namespace tandem {

// The shape of a group.
struct Split {
  int ranks = 1;  // In each stage.
  int stages = 1;
};

// PlanModel, whose error also gives the sizes of stage that would work.
absl::StatusOr<ModelPlan> PlanSplit(const std::filesystem::path& folder, Backend& backend,
                                    const LoadOptions& options, Split split);

// The text of --plan, for ranks that each have `memory` bytes to use.
absl::StatusOr<std::string> DescribePlan(const std::filesystem::path& folder, Backend& backend,
                                         const LoadOptions& options, Split split, size_t memory);

}  // namespace tandem
