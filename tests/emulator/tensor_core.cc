#include "tests/emulator/tensor_core.h"

#include <bit>
#include <cmath>

#include "tests/emulator/card.h"

namespace tandem::emulator {
namespace {

float Widened(uint32_t bfloat16) { return std::bit_cast<float>(bfloat16 << 16); }
uint32_t IsSpecial(uint32_t bfloat16) { return (bfloat16 & 0x7F80) == 0x7F80 ? 1 : 0; }

// Infinities and NaNs follow IEEE's rules, except that there is one NaN. Returns 0 if the sum meets
// neither.
float SumOfSpecials(const TileOperands& operands, int row, int column, int first, int end,
                    float sum) {
  float special = std::isfinite(sum) ? 0 : sum;
  for (int k = first; operands.depth == 16 && k < end; ++k) {
    const uint16_t left = operands.left[row][k];
    const uint16_t right = operands.right[k][column];
    if ((IsSpecial(left) | IsSpecial(right)) != 0) special += Widened(left) * Widened(right);
  }
  return std::isnan(special) ? std::bit_cast<float>(0x7FFFFFFFU) : special;
}

template <TensorCore kCore, int kDepth>
[[gnu::always_inline]] inline void MultiplyAs(const TileOperands& operands, float (&sums)[16][8]) {
  const auto factor = [](uint32_t bits) {
    return kDepth == 16 ? Factor::OfBFloat16(bits) : Factor::OfFloat8(bits);
  };
  Factors<8> right[kDepth];
  uint32_t special_right = 0;
  for (int k = 0; k < kDepth; ++k) {
    for (int column = 0; column < 8; ++column) {
      const Factor own = factor(operands.right[k][column]);
      right[k].mantissas[column] = own.mantissa;
      right[k].exponents[column] = own.exponent;
      special_right |= IsSpecial(operands.right[k][column]);
    }
  }
  for (int row = 0; row < 16; ++row) {
    Factor left[kDepth];
    uint32_t special = special_right;
    for (int k = 0; k < kDepth; ++k) {
      left[k] = factor(operands.left[row][k]);
      special |= IsSpecial(operands.left[row][k]);
    }
    for (int first = 0; first < kDepth; first += kCore.group) {
      float before[8];
      for (int column = 0; column < 8; ++column) {
        before[column] = sums[row][column];
        special |= IsSpecial(std::bit_cast<uint32_t>(before[column]) >> 16);
      }
      AddGroup<8>(kCore, left + first, right + first, sums[row]);
      for (int column = 0; special != 0 && column < 8; ++column) {
        const float value =
            SumOfSpecials(operands, row, column, first, first + kCore.group, before[column]);
        if (value != 0) sums[row][column] = value;
      }
    }
  }
}

}  // namespace

// Shifts by a different amount in each lane need AVX2.
[[gnu::target_clones("arch=x86-64-v4", "avx2", "default")]] void MultiplyTile(
    const TensorCore& core, const TileOperands& operands, float (&sums)[16][8]) {
  if (core.group == kHopperFloat8.group) return MultiplyAs<kHopperFloat8, 32>(operands, sums);
  if (core.group == kHopperBFloat16.group) return MultiplyAs<kHopperBFloat16, 16>(operands, sums);
  MultiplyAs<kAmpereBFloat16, 16>(operands, sums);
}

const TensorCore& ChosenTensorCore() {
  static const bool hopper_or_later = ChosenCard().architecture >= 90;
  return hopper_or_later ? kHopperBFloat16 : kAmpereBFloat16;
}

}  // namespace tandem::emulator
