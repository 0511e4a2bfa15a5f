#pragma once

// The quantised tensors that are stored row by row: those of FP8 releases, compressed-tensors,
// ModelOpt and gpt-oss.

#include <optional>

#include "absl/status/statusor.h"
#include "engine/checkpoint/quantization.h"
#include "engine/checkpoint/tensor_finder.h"

namespace tandem {

// Judges by the tensors that are present. It is unset for a matrix that is not stored so.
std::optional<QuantScheme::Packing> PackingByRows(const TensorFinder& finder,
                                                  const TensorWindow& window);

// The result must not outlive `finder`.
absl::StatusOr<StoredRows> OpenQuantizedRows(const TensorFinder& finder, const QuantScheme& scheme,
                                             const TensorWindow& window);

}  // namespace tandem
