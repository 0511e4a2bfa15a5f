#pragma once

// Quantised values on the device: weights, and what an FP8 cache holds.

#include "kernels/cuda/device.h"
#include "kernels/formats/float8.h"

namespace tandem::cuda {

// Code number `index` of a word, with its sign, exponent and mantissa moved to a float's. That is
// too small by the difference of the exponents' biases, and is subnormal when the code is.
template <int kExponentBits, int kMantissaBits>
TANDEM_DEVICE float Unbiased(uint32_t codes, int index) {
  constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  constexpr uint32_t kMask = 1U << 31 | ((1U << (kBits - 1)) - 1) << (23 - kMantissaBits);
  const auto top = static_cast<int32_t>(codes << (32 - kBits * (index + 1)));
  return FloatOf(top >> (8 - kExponentBits) & kMask);
}

TANDEM_DEVICE float Float8At(uint32_t codes, int index) {
  return Unbiased<4, 3>(codes, index) * 0x1p120F;
}

TANDEM_DEVICE float Float4At(uint32_t codes, int index) {
  return Unbiased<2, 1>(codes, index) * 0x1p126F;
}

// One plane of eight values: value(0) to value(7).
template <class Value>
TANDEM_DEVICE Words PackEight(int plane, Value value) {
  Words words;
  TANDEM_UNROLL
  for (int i = 0; i < 4; ++i) words.at[i] = PackPlane(value(2 * i), value(2 * i + 1), plane);
  return words;
}

// One plane of the eight values whose FP8 or MXFP4 codes start at `codes`. Each is scaled before it
// is rounded, so a quantised matrix gives the bits of its float32 twin.
TANDEM_DEVICE Words WidenEight(DType type, const std::byte* codes, float scale, int plane) {
  if (type == DType::kMxFloat4) {
    const uint32_t word = *reinterpret_cast<const uint32_t*>(codes);
    return PackEight(plane, [&](int i) { return Float4At(word, i) * scale; });
  }
  const uint64_t both = *reinterpret_cast<const uint64_t*>(codes);
  const auto word = [&](int i) { return static_cast<uint32_t>(both >> i / 4 * 32); };
  return PackEight(plane, [&](int i) { return Float8At(word(i), i % 4) * scale; });
}

// A warp rounds `count` values to E4M3, under one Float8Scale.
TANDEM_DEVICE void StoreFloat8(const float* values, int count, uint8_t* codes, float* scale) {
  int largest = 0;
  for (int i = Lane(); i < count; i += kWarpLanes) {
    largest = Max<int>(largest, MagnitudeOf(values[i]));
  }
  const float own_scale = Float8Scale(WarpReduce(largest, Larger()));
  const float inverse = 1 / own_scale;
  for (int i = Lane(); i < count; i += kWarpLanes) codes[i] = ToFloat8(values[i] * inverse);
  if (Lane() == 0) *scale = own_scale;
}

}  // namespace tandem::cuda
