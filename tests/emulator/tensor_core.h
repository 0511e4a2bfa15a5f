#pragma once

#include <cstdint>

#include "kernels/formats/tensor_core_sum.h"

namespace tandem::emulator {

inline constexpr int kMostDepth = 32;

// The operands of one instruction, as bfloat16 bits or E4M3 codes.
struct TileOperands {
  uint16_t left[16][kMostDepth];
  uint16_t right[kMostDepth][8];
  int depth = 16;  // 32 for codes, which must not be NaN.
};

// sums += left * right, with the very bits of the tensor core.
void MultiplyTile(const TensorCore& core, const TileOperands& operands, float (&sums)[16][8]);

// That of the chosen card, for bfloat16.
const TensorCore& ChosenTensorCore();

}  // namespace tandem::emulator
