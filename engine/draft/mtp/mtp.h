#pragma once

#include <memory>
#include <string_view>

#include "engine/draft/drafter.h"
#include "engine/layers/model_source.h"

namespace tandem {

// Loads the multi-token prediction (MTP) layer that lies in the checkpoint of `target`, whose
// Architecture::name is `architecture`. docs/speculation.md has its equations.
absl::StatusOr<std::unique_ptr<EngineDrafter>> LoadMtp(const ModelSource& source,
                                                       const Model& target,
                                                       std::string_view architecture);

}  // namespace tandem
