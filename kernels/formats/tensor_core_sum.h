#pragma once

// What one instruction of an NVIDIA tensor core adds up, bit for bit, in integers. The model is
// that of MMA-Sim (arXiv 2511.10909), and tests/oracle/test_tensor_core.py compares the two.
//
// The exact products of a group and the accumulator are aligned to the largest exponent among them,
// cut to a fixed number of fraction bits, and added exactly. The sum is cut toward zero.

#include <bit>
#include <cstdint>

#include "proto/sampling/host_device.h"

namespace tandem {

struct TensorCore {
  int group;          // Products that are added at once.
  int fraction_bits;  // That each term keeps, below the largest exponent.
  int result_bits;    // Of the result's mantissa.
  int zero_exponent;  // What a zero counts as in the alignment.
};

inline constexpr TensorCore kAmpereBFloat16 = {8, 24, 23, -132};   // Ada too.
inline constexpr TensorCore kHopperBFloat16 = {16, 25, 23, -133};  // Blackwell too.
inline constexpr TensorCore kHopperFloat8 = {32, 13, 13, -133};    // Of wgmma.

// A finite operand, whose value is mantissa * 2^(exponent - kFactorBits).
struct Factor {
  static constexpr int kFactorBits = 7;
  static constexpr int kNoExponent = -1000;  // Of zero, so that it cannot be the largest.

  TANDEM_HOST_DEVICE static Factor OfBFloat16(uint32_t bits) {
    return Of(bits >> 15, bits >> 7 & 255, bits & 127, 127);
  }
  TANDEM_HOST_DEVICE static Factor OfFloat8(uint32_t code) {
    return Of(code >> 7, code >> 3 & 15, (code & 7) << 4, 7);
  }
  TANDEM_HOST_DEVICE static Factor Of(uint32_t sign, int biased, int fraction, int bias) {
    const int magnitude = biased == 0 ? fraction : fraction + (1 << kFactorBits);
    const int exponent = (biased == 0 ? 1 : biased) - bias;
    return {sign != 0 ? -magnitude : magnitude, magnitude == 0 ? kNoExponent : exponent};
  }

  int32_t mantissa;
  int32_t exponent;
};

// One factor for each of several sums, laid out so that a compiler can vectorise over them.
template <int kSums>
struct Factors {
  int32_t mantissas[kSums];
  int32_t exponents[kSums];
};

// value * 2^-shift, cut toward zero. `shift` is not negative.
TANDEM_HOST_DEVICE inline int32_t ShiftTowardZero(int32_t value, int shift) {
  const int32_t magnitude = (value < 0 ? -value : value) >> (shift < 31 ? shift : 31);
  return value < 0 ? -magnitude : magnitude;
}

// units * 2^exponent, cut toward zero to a float with `bits` of mantissa. Never -0.
TANDEM_HOST_DEVICE inline float CutToFloat(int64_t units, int exponent, int bits) {
  const auto power = [](int of) { return std::bit_cast<double>(int64_t{of + 1023} << 52); };
  const double exact = static_cast<double>(units) * power(exponent);
  if (exact < 0x1p-126 && exact > -0x1p-126) {
    const auto steps = static_cast<int32_t>(exact * power(126 + bits));
    return static_cast<float>(steps * power(-126 - bits));
  }
  const uint64_t kept = ~uint64_t{0} << (52 - bits);
  return static_cast<float>(std::bit_cast<double>(std::bit_cast<uint64_t>(exact) & kept));
}

// sums[j] += the products of left[k] and right[k]'s j-th, for the k of one group. The sums must be
// finite.
template <int kSums>
TANDEM_HOST_DEVICE inline void AddGroup(const TensorCore& core, const Factor* left,
                                        const Factors<kSums>* right, float* sums) {
  constexpr int kMostBits = 25;  // Terms are brought to this many fraction bits, and then cut.
  constexpr int kProductScale = 1 << (kMostBits - 2 * Factor::kFactorBits);
  int32_t own_mantissas[kSums];
  int32_t own_exponents[kSums];
  int32_t largest[kSums];
  for (int j = 0; j < kSums; ++j) {
    const auto bits = std::bit_cast<int32_t>(sums[j]);
    const int biased = bits >> 23 & 255;
    const int magnitude = (bits & 0x7FFFFF) + (biased == 0 ? 0 : 1 << 23);
    own_mantissas[j] = (bits < 0 ? -magnitude : magnitude) * (1 << (kMostBits - 23));
    own_exponents[j] = magnitude == 0 ? core.zero_exponent : (biased == 0 ? 1 : biased) - 127;
    largest[j] = own_exponents[j];
  }
  for (int k = 0; k < core.group; ++k) {
    for (int j = 0; j < kSums; ++j) {
      const int exponent = left[k].exponent + right[k].exponents[j];
      largest[j] = exponent > largest[j] ? exponent : largest[j];
    }
  }
  // A product is below 4 * 2^fraction_bits, so a group's fit 32 bits. With the accumulator they
  // may not.
  const int dropped = kMostBits - core.fraction_bits;
  int32_t units[kSums] = {};
  for (int k = 0; k < core.group; ++k) {
    for (int j = 0; j < kSums; ++j) {
      const int below = largest[j] - left[k].exponent - right[k].exponents[j];
      const int32_t product = left[k].mantissa * kProductScale * right[k].mantissas[j];
      units[j] += ShiftTowardZero(product, below + dropped);
    }
  }
  for (int j = 0; j < kSums; ++j) {
    const int64_t own = ShiftTowardZero(own_mantissas[j], largest[j] - own_exponents[j] + dropped);
    sums[j] = CutToFloat(own + units[j], largest[j] - core.fraction_bits, core.result_bits);
  }
}

}  // namespace tandem
