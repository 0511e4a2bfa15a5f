#pragma once

// One value at a time between float32 and the stored types, on the host.

#include <hwy/base.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/formats/codes.h"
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

inline float LoadScale(ScaleType type, const std::byte* from) {
  if (type == ScaleType::kInt8) return static_cast<int8_t>(*from);
  if (type == ScaleType::kE4M3) return Float8Value(*from);
  if (type == ScaleType::kE8M0) return PowerOfTwoValue(*from);
  if (type == ScaleType::kFloat32) return LoadValue(DType::kFloat32, from);
  return LoadValue(type == ScaleType::kFloat16 ? DType::kFloat16 : DType::kBFloat16, from);
}

// Rounds to nearest. `type` is one of the three floats.
inline void StoreScale(float value, ScaleType type, std::byte* to) {
  if (type == ScaleType::kFloat32) return StoreValue(value, DType::kFloat32, to);
  StoreValue(value, type == ScaleType::kFloat16 ? DType::kFloat16 : DType::kBFloat16, to);
}

// What a quantised row's code stands for, before it is scaled.
inline float LevelAt(const MatrixShape& shape, const std::byte* row, int column) {
  if (shape.type == DType::kFloat8) return Float8Value(row[column]);
  if (shape.type == DType::kMxFloat4) {
    return Float4Value(std::to_integer<int>(row[column / 2]) >> column % 2 * 4);
  }
  const TypeTraits& traits = TraitsOf(shape.type);
  const int code = CodeAt(traits.bits, shape.columns, row, column);
  return traits.table != nullptr ? (*traits.table)[code] : code - traits.zero_code;
}

// Widens one row of a matrix, given as Backend::WriteRows takes it.
inline void WidenRow(const MatrixShape& shape, const std::byte* row, float* out) {
  if (!IsQuantized(shape.type)) {
    for (int i = 0; i < shape.columns; ++i) {
      out[i] = LoadValue(shape.type, row + i * SizeOf(shape.type));
    }
    return;
  }
  for (int first = 0; first < shape.columns; first += shape.scale_columns) {
    const auto factor = [&](RowFactor which, float absent) {
      const FactorLayout layout = shape.factor(which);
      if (layout.count == 0) return absent;
      const int at = first / layout.columns * SizeOf(layout.type);
      return LoadScale(layout.type, row + shape.factor_start(which) + at);
    };
    const float scale = factor(kGroupScale, 1) * factor(kBlockScale, 1);
    const float unit = TraitsOf(shape.type).offset_in_steps ? scale : factor(kBlockOffset, 1);
    const float offset = factor(kGroupOffset, -0.0F) * unit;  // Adding -0 changes no bit.
    for (int i = first; i < std::min(first + shape.scale_columns, shape.columns); ++i) {
      out[i] = LevelAt(shape, row, i) * scale + offset;
    }
  }
}

}  // namespace tandem
