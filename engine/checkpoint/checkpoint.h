#pragma once

#include <filesystem>
#include <memory>

#include "engine/checkpoint/quantization.h"

namespace tandem {

// The tensors of a model folder, plain or quantised.
absl::StatusOr<std::unique_ptr<WeightSource>> OpenCheckpoint(const std::filesystem::path& folder,
                                                             const Quantization& quantization);

}  // namespace tandem
