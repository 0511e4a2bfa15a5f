#pragma once

#include <cstddef>
#include <span>

#include "kernels/tensor.h"

namespace tandem {

inline constexpr int kInt8ScaleColumns = 64;

// Rounds whole rows to a matrix of type kInt8, as Backend::WriteRows takes them. Each group's
// largest weight becomes 127, and one that is not finite makes its whole group NaN.
void QuantizeRows(const MatrixShape& shape, std::span<const float> values,
                  std::span<std::byte> out);

}  // namespace tandem
