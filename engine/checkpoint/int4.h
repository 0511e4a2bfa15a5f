#pragma once

#include <cstddef>
#include <span>

#include "kernels/tensor.h"

namespace tandem {

// Rounds whole rows to a matrix of type kInt4K or kInt5K, as Backend::WriteRows takes them. Each
// group's levels are fitted to its weights by least squares. One that is not finite makes its block
// NaN.
void QuantizeRowsByFitting(const MatrixShape& shape, std::span<const float> values,
                           std::span<std::byte> out);

}  // namespace tandem
