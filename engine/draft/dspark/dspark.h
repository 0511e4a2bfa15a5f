#pragma once

#include <memory>

#include "engine/draft/drafter.h"
#include "engine/layers/model_source.h"

namespace tandem {

// Loads a DSpark drafter of either form for `target`. docs/speculation.md has its equations.
absl::StatusOr<std::unique_ptr<EngineDrafter>> LoadDspark(const ModelSource& source,
                                                          const Model& target);

}  // namespace tandem
