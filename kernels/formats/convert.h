#pragma once

// One value at a time between float32 and the stored types, on the host.

#include <hwy/base.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/tensor.h"

namespace tandem {

inline float LoadValue(DType type, const std::byte* from) {
  const auto load = [from]<class T>(T value) {
    hwy::CopyBytes<sizeof(T)>(from, &value);
    return hwy::ConvertScalarTo<float>(value);
  };
  if (type == DType::kFloat32) return load(float{});
  return type == DType::kFloat16 ? load(hwy::float16_t{}) : load(hwy::bfloat16_t{});
}

// Rounds to nearest, ties to even.
inline void StoreValue(float value, DType type, std::byte* to) {
  const auto store = [to](auto stored) { std::memcpy(to, &stored, sizeof(stored)); };
  if (type == DType::kFloat32) return store(value);
  if (type == DType::kFloat16) return store(hwy::F16FromF32(value));
  store(hwy::BF16FromF32(value));
}

// E4M3: a sign, four bits of exponent with a bias of 7, and three of mantissa.
inline float Float8Value(std::byte code) {
  const int bits = std::to_integer<int>(code);
  const int exponent = bits >> 3 & 15;
  const int units = exponent == 0 ? bits & 7 : (8 + (bits & 7)) << (exponent - 1);
  return (bits & 0x80 ? -0x1p-9F : 0x1p-9F) * units;
}

// E2M1
inline float Float4Value(int nibble) {
  constexpr std::array kMagnitudes = {0.0F, 0.5F, 1.0F, 1.5F, 2.0F, 3.0F, 4.0F, 6.0F};
  return nibble & 8 ? -kMagnitudes[nibble & 7] : kMagnitudes[nibble & 7];
}

// E8M0: 2^(code - 127). The smallest, which float32 holds only as a subnormal, counts as 0.
inline float PowerOfTwoValue(std::byte code) {
  return std::bit_cast<float>(std::to_integer<uint32_t>(code) << 23);
}

// Widens one row of a matrix, given as Backend::WriteRows takes it.
inline void WidenRow(const MatrixShape& shape, const std::byte* row, float* out) {
  const std::byte* scales = row + shape.value_bytes();
  for (int i = 0; i < shape.columns; ++i) {
    if (HasByteCodes(shape.type)) {
      const float code =
          shape.type == DType::kInt8 ? static_cast<int8_t>(row[i]) : Float8Value(row[i]);
      out[i] = code * LoadValue(DType::kFloat32, scales + i / shape.scale_columns * sizeof(float));
    } else if (shape.type == DType::kMxFloat4) {
      out[i] = Float4Value(std::to_integer<int>(row[i / 2]) >> i % 2 * 4) *
               PowerOfTwoValue(scales[i / kScaleGroup]);
    } else {
      out[i] = LoadValue(shape.type, row + i * SizeOf(shape.type));
    }
  }
}

}  // namespace tandem
