#pragma once

// Quantised values on the device: weights, and what an FP8 cache holds.

#include "kernels/cuda/device.h"
#include "kernels/formats/float8.h"

namespace tandem::cuda {

// E4M3 code number `index` of a word. With its sign, exponent and mantissa moved to a float's, it
// is too small by the difference of the exponents' biases, and is subnormal when the code is.
TANDEM_DEVICE float Float8At(uint32_t codes, int index) {
  const auto top = static_cast<int32_t>(codes << (24 - 8 * index));
  return FloatOf(top >> 4 & 0x87F00000) * 0x1p120F;
}

// One plane of eight values: value(0) to value(7).
template <class Value>
TANDEM_DEVICE Words PackEight(int plane, Value value) {
  Words words;
  TANDEM_UNROLL
  for (int i = 0; i < 4; ++i) words.at[i] = PackPlane(value(2 * i), value(2 * i + 1), plane);
  return words;
}

// Eight values of an FP8 cache, in bfloat16. Whatever the codes, a scale of 0 gives zeros.
TANDEM_DEVICE Words WidenEight(const std::byte* codes, float scale) {
  const uint64_t both = *reinterpret_cast<const uint64_t*>(codes);
  const auto word = [&](int i) { return static_cast<uint32_t>(both >> i / 4 * 32); };
  return PackEight(/*plane=*/0, [&](int i) { return Float8At(word(i), i % 4) * scale; });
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
