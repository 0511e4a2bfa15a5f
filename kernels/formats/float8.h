#pragma once

// Rounding to E4M3, for host and device. A code is a sign, four bits of exponent with a
// bias of 7, and three of mantissa.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "proto/sampling/host_device.h"

namespace tandem {

inline constexpr float kLargestFloat8 = 448;

// An integer that sorts as |value| does, with NaN above infinity.
TANDEM_HOST_DEVICE inline uint32_t MagnitudeOf(float value) {
  return std::bit_cast<uint32_t>(value) & 0x7FFFFFFF;
}

// The least power of two by which values up to this magnitude fit E4M3, or NaN if one is not
// finite. A code times such a scale is exact in bfloat16.
TANDEM_HOST_DEVICE inline float Float8Scale(uint32_t largest_magnitude) {
  constexpr uint32_t kInfinity = 0x7F800000;
  constexpr uint32_t kLeastExponent = 127 - 100;   // Keeps every scaled code a normal number.
  constexpr uint32_t kLargestMantissa = 0x600000;  // 448 is 1.75 * 2^8.
  if (largest_magnitude >= kInfinity) return std::bit_cast<float>(0x7FC00000U);
  const uint32_t carry = (largest_magnitude & 0x7FFFFF) > kLargestMantissa ? 1 : 0;
  const uint32_t exponent = (largest_magnitude >> 23) + carry;
  return std::bit_cast<float>(((exponent > kLeastExponent ? exponent : kLeastExponent) - 8) << 23);
}

// To the nearest code, ties to even. What is too large, or NaN, becomes the largest.
TANDEM_HOST_DEVICE inline uint8_t ToFloat8(float value) {
  constexpr uint32_t kLargestCode = 0x7E;
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 24 & 0x80;
  const uint32_t bits = MagnitudeOf(value);
  if (bits >= MagnitudeOf(kLargestFloat8)) return sign | kLargestCode;
  if (bits < MagnitudeOf(0x1p-6F)) {
    // Subnormal codes count steps of 2^-9, which is the last place of 2^14.
    return sign | (std::bit_cast<uint32_t>(std::bit_cast<float>(bits) + 0x1p14F) & 0xF);
  }
  const uint32_t rounded = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
  return sign | (rounded - ((127 - 7) << 3));
}

// Rounds `count` values under one Float8Scale, which it returns. Their codes lie `stride` apart.
inline float RoundToFloat8(const float* values, int count, std::byte* codes, int stride = 1) {
  uint32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = std::max(largest, MagnitudeOf(values[i]));
  const float scale = Float8Scale(largest);
  const float inverse = 1 / scale;
  for (int i = 0; i < count; ++i) codes[i * stride] = std::byte{ToFloat8(values[i] * inverse)};
  return scale;
}

}  // namespace tandem
