#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <random>
#include <vector>

#include "tests/kernels/device.h"

namespace tandem {

// Rows that keep the size of their inputs, with every code but the NaNs. Unless `fine_scales`,
// bfloat16 holds each weight exactly.
inline std::vector<std::byte> RandomCodes(const MatrixShape& shape, uint32_t seed,
                                          bool fine_scales) {
  const int rows = shape.count * shape.rows;
  const int exponent = std::ilogb(1 / std::sqrt(shape.columns));
  const bool float8 = shape.type == DType::kFloat8;
  std::minstd_rand random(seed);
  std::vector<std::byte> bytes(rows * shape.row_bytes());
  for (std::byte* at = bytes.data(); at < bytes.data() + bytes.size();) {
    for (size_t i = 0; i < shape.value_bytes(); ++i) {
      const int code = random() >> 8 & 255;
      *at++ = static_cast<std::byte>(float8 && code % 128 == 127 ? 0 : code);
    }
    for (int i = 0; i < shape.scales_per_row(); ++i, at += shape.scale_size()) {
      if (HasByteCodes(shape.type)) {
        const float scale =
            8 + (float8 ? random() % 8 : random() % 2 * 8) + (fine_scales ? 1.0F / 3 : 0);
        StoreValue(std::ldexp(scale, exponent - 10), DType::kFloat32, at);
      } else {
        *at = static_cast<std::byte>(124 + exponent + random() % 3);
      }
    }
  }
  return bytes;
}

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
