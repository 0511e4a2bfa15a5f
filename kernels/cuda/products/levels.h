#pragma once

// Reading the factors of quantised weights, and their integer levels. weight_types.h has the
// formula.

#include "kernels/cuda/codes.h"
#include "kernels/cuda/products/matrix.h"

namespace tandem::cuda {

// Byte `index` of a word, less `zero`. It is put in the low bits of 2^23, since a conversion is
// several times slower.
TANDEM_DEVICE float ByteLess(uint32_t bytes, int index, int zero) {
  constexpr uint32_t kTwoTo23 = 0x4B000000;
  return FloatOf((bytes >> 8 * index & 255) | kTwoTo23) - FloatOf(kTwoTo23 | zero);
}

TANDEM_DEVICE float ScaleAt(ScaleType type, const std::byte* from) {
  if (type == ScaleType::kFloat32) return *reinterpret_cast<const float*>(from);
  if (type == ScaleType::kFloat16) return WidenFloat16(*reinterpret_cast<const uint16_t*>(from));
  if (type == ScaleType::kBFloat16) return FirstOf(*reinterpret_cast<const uint16_t*>(from));
  const auto byte = static_cast<uint32_t>(*from);
  if (type == ScaleType::kInt8) return ByteLess(byte ^ 128, 0, 128);
  return type == ScaleType::kE4M3 ? Float8At(byte, 0) : FloatOf(byte << 23);
}

// A weight is its level times `scale`, plus `offset`.
struct Scaling {
  float scale;
  float offset;
};

// place(factor) is where the number of that factor lies.
template <class Place>
TANDEM_DEVICE Scaling ScalingOf(const MatrixView& matrix, Place place) {
  const auto read = [&](int factor, float absent) {
    const FactorView& view = matrix.factors[factor];
    return view.size == 0 ? absent : ScaleAt(view.type, place(factor));
  };
  const float scale = read(kGroupScale, 1) * read(kBlockScale, 1);
  const float unit = matrix.offset_in_steps ? scale : read(kBlockOffset, 1);
  return {scale, read(kGroupOffset, -0.0F) * unit};  // Adding -0 changes no bit.
}

// The levels of the columns from 4 * quad on, each plus coding.zero in a byte. `low` and `high` are
// the planes of formats/codes.h.
TANDEM_DEVICE uint32_t QuadOfLevels(const LevelCoding& coding, const std::byte* low,
                                    const std::byte* high, int quad) {
  constexpr uint32_t kEachByte = 0x01010101;
  const auto* low_words = reinterpret_cast<const uint32_t*>(low);
  if (coding.bits == 8) return low_words[quad] ^ 128 * kEachByte;
  const uint32_t codes = low_words[quad >> 1] >> (quad & 1) * 4 & 15 * kEachByte;
  if (coding.bits > 4) {
    const int at = quad * (coding.bits - 4);  // Counted in the bits of one byte of each word.
    const uint32_t mask = ((1U << (coding.bits - 4)) - 1) * kEachByte;
    return codes | (reinterpret_cast<const uint32_t*>(high)[at >> 3] >> (at & 7) & mask) << 4;
  }
  if (!coding.has_table) return codes;
  uint32_t levels = 0;
  TANDEM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32_t code = codes >> 8 * i & 15;
    const uint64_t half = code < 8 ? coding.table[0] : coding.table[1];
    levels |= static_cast<uint32_t>(half >> code % 8 * 8 & 255) << 8 * i;
  }
  return levels;
}

}  // namespace tandem::cuda
