#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "kernels/formats/random_codes.h"
#include "tests/kernels/device.h"

namespace tandem {

inline std::unique_ptr<Matrix> RandomMatrix(Device& device, const MatrixShape& shape,
                                            uint32_t seed) {
  if (IsQuantized(shape.type)) return device.PutRows(RandomCodes(shape, seed, false), shape);
  const int count = shape.count * shape.rows * shape.columns;
  return device.PutMatrix(RandomValues(count, seed, 1 / std::sqrt(shape.columns)), shape);
}

// Multiplies the rows of `in`, `chunk` at a time.
inline Values MultiplyInChunks(Device& device, Tensor in, const Matrix& weights, Tensor bias,
                               int chunk) {
  const Tensor out = device.Poisoned(in.rows, weights.shape().count * weights.shape().outputs());
  for (int first = 0; first < in.rows; first += chunk) {
    const int count = std::min(chunk, in.rows - first);
    device->MatMul(in.Rows(first, count), weights, bias, out.Rows(first, count));
  }
  return device.Read(out);
}

}  // namespace tandem
