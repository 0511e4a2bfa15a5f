#pragma once

// Quantised weights for checks and benchmarks.

#include <cmath>
#include <random>
#include <vector>

#include "kernels/formats/convert.h"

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
    for (int index = 0; index < kFactorCount; ++index) {
      const FactorLayout factor = shape.factor(index);
      for (int i = 0; i < factor.count; ++i, at += SizeOf(factor.type)) {
        if (factor.type == ScaleType::kE8M0) {
          *at = static_cast<std::byte>(124 + exponent + random() % 3);
        } else if (factor.type == ScaleType::kE4M3) {
          *at = static_cast<std::byte>(0x38 + random() % 16);  // From 1 to 3.75.
        } else if (factor.type == ScaleType::kInt8) {
          const int number = random() % 2 == 0 ? 1 : -2;
          *at = static_cast<std::byte>(fine_scales ? number * (1 + random() % 7) : number);
        } else {
          const float scale =
              8 + (float8 ? random() % 8 : random() % 2 * 8) + (fine_scales ? 1.0F / 3 : 0);
          StoreScale(std::ldexp(scale, exponent - 10), factor.type, at);
        }
      }
    }
  }
  return bytes;
}

}  // namespace tandem
