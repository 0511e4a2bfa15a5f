#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "engine/layers/model_source.h"
#include "engine/models/model.h"

namespace tandem {

struct Architecture {
  std::string_view name;  // As in config.json's "architectures".
  std::string_view model_type;
  absl::StatusOr<std::unique_ptr<Model>> (*load)(const ModelSource& source);
};

// Each family's file lists its own.
std::span<const Architecture> DenseArchitectures();
std::span<const Architecture> ExpertArchitectures();
std::span<const Architecture> GemmaArchitectures();
std::span<const Architecture> LatentArchitectures();
std::span<const Architecture> DeltaArchitectures();
std::span<const Architecture> HyperArchitectures();

}  // namespace tandem
