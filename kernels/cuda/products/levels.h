#pragma once

// The values of quantised weights, from their codes and factors. weight_types.h has the formula.
// Widening bounds the speed of a quantised product, so each type's code is compiled from its
// traits.

#include <utility>

#include "kernels/cuda/codes.h"
#include "kernels/cuda/products/matrix.h"

namespace tandem::cuda {

// Calls use.template operator()<type>() for a quantised type.
template <int kFirst = static_cast<int>(DType::kFloat8), int kEnd = kTypeTraits.size(), class Use>
TANDEM_DEVICE void WithQuantizedType(DType type, const Use& use) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
    use.template operator()<static_cast<DType>(kFirst)>();
  } else if (static_cast<int>(type) < kMiddle) {
    WithQuantizedType<kFirst, kMiddle>(type, use);
  } else {
    WithQuantizedType<kMiddle, kEnd>(type, use);
  }
}

template <DType kType>
inline constexpr int kBitsOf = TraitsOf(kType).bits;  // NOLINT(google-readability-casting)

// Byte `index` of a word, less `zero`. It is put in the low bits of 2^23, since a conversion is
// several times slower.
TANDEM_DEVICE float ByteLess(uint32_t bytes, int index, int zero) {
  constexpr uint32_t kTwoTo23 = 0x4B000000;
  return FloatOf(PickBytes(bytes, kTwoTo23, 0x7440 | index)) - FloatOf(kTwoTo23 | zero);
}

TANDEM_DEVICE float ScaleAt(ScaleType type, const std::byte* from) {
  if (type == ScaleType::kFloat32) return *reinterpret_cast<const float*>(from);
  if (type == ScaleType::kFloat16) return WidenFloat16(*reinterpret_cast<const uint16_t*>(from));
  if (type == ScaleType::kBFloat16) return FirstOf(*reinterpret_cast<const uint16_t*>(from));
  const auto byte = static_cast<uint32_t>(*from);
  if (type == ScaleType::kInt8) return ByteLess(byte ^ 128, 0, 128);
  return type == ScaleType::kE4M3 ? Float8At(byte, 0) : FloatOf(byte << 23);
}

// One of the four factors, or `absent` if the type lacks it. place(factor, size) is where it lies.
template <DType kType, int kFactor, class Place>
TANDEM_DEVICE float FactorOf(const MatrixView& matrix, const Place& place, float absent) {
  constexpr ScaleType kNumber = TraitsOf(kType).factors[kFactor];
  if constexpr (kNumber == ScaleType::kNone) {
    return absent;
  } else if constexpr (kNumber != ScaleType::kAnyFloat) {
    return ScaleAt(kNumber, place(kFactor, SizeOf(kNumber)));
  } else {
    const ScaleType number = matrix.factors[kFactor].type;
    if (number == ScaleType::kFloat32) return ScaleAt(ScaleType::kFloat32, place(kFactor, 4));
    const uint16_t bits = *reinterpret_cast<const uint16_t*>(place(kFactor, 2));
    return number == ScaleType::kFloat16 ? WidenFloat16(bits) : FirstOf(bits);
  }
}

// What turns the levels of one group of columns into weights.
template <DType kType>
class Scaling {
 public:
  template <class Place>
  TANDEM_DEVICE Scaling(const MatrixView& matrix, const Place& place)
      : scale_(FactorOf<kType, kGroupScale>(matrix, place, 1) *
               FactorOf<kType, kBlockScale>(matrix, place, kLevelUnit)),
        offset_(FactorOf<kType, kGroupOffset>(matrix, place, 0) *
                (kOffsetInSteps ? scale_ : FactorOf<kType, kBlockOffset>(matrix, place, 1))) {}

  TANDEM_DEVICE float operator()(float level) const {
    // With other offsets the scale is so short that the product is exact, and fusing changes no
    // bit.
    if constexpr (kOffsetInSteps) return level * scale_ + offset_;
    return kHasOffset ? fmaf(level, scale_, offset_) : level * scale_;
  }

 private:
  static constexpr bool kHasOffset = TraitsOf(kType).factors[kGroupOffset] != ScaleType::kNone;
  static constexpr bool kOffsetInSteps = TraitsOf(kType).offset_in_steps;
  // MXFP4's levels are looked up doubled, as NVFP4's are.
  static constexpr float kLevelUnit = kType == DType::kMxFloat4 ? 0.5F : 1;

  const float scale_;
  const float offset_;
};

// A word of a table of levels, with each level plus 128 in a byte.
constexpr uint32_t TableWord(const LevelTable& table, int word) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= static_cast<uint32_t>(table[4 * word + i] + 128) << 8 * i;
  return bytes;
}

// The levels of the four lowest nibbles, each plus 128 in a byte.
template <DType kType>
TANDEM_DEVICE uint32_t LookUpFour(uint32_t nibbles) {
  constexpr LevelTable kTable =
      kType == DType::kMxFloat4 ? kDoubledFloat4Levels : *TraitsOf(kType).table;
  constexpr Words kWords = {
      {TableWord(kTable, 0), TableWord(kTable, 1), TableWord(kTable, 2), TableWord(kTable, 3)}};
  const uint32_t if_low = PickBytes(kWords.at[0], kWords.at[1], nibbles & 0x7777);
  const uint32_t if_high = PickBytes(kWords.at[2], kWords.at[3], nibbles & 0x7777);
  return PickBytes(if_low, if_high, 0x3210 | (nibbles >> 1 & 0x4444));
}

// The level of a column. `low` and `high` are the planes of formats/codes.h. In a loop over
// constant columns, the compiler shares the work on each word among its columns.
template <DType kType>
TANDEM_DEVICE float LevelAt(const uint32_t* low, const uint32_t* high, int column) {
  constexpr uint32_t kEachByte = 0x01010101;
  constexpr int kBits = kBitsOf<kType>;
  constexpr int kZero = TraitsOf(kType).zero_code;
  constexpr bool kHasTable = kType == DType::kMxFloat4 || TraitsOf(kType).table != nullptr;
  const int quad = column / 4;
  if constexpr (kType == DType::kFloat8) {
    const Pair pair = WidenFloat8Pair(low[quad] >> column % 4 / 2 * 16);
    return column % 2 == 0 ? pair.first : pair.second;
  } else if constexpr (kBits == 8) {
    return ByteLess(low[quad] ^ 128 * kEachByte, column % 4, kZero);
  } else if constexpr (kHasTable) {
    const int nibble = kType == DType::kMxFloat4 ? column % 8 : column % 4 * 2 + quad % 2;
    return ByteLess(LookUpFour<kType>(low[column / 8] >> nibble / 4 * 16), nibble % 4, 128);
  } else {
    uint32_t codes = low[quad / 2] >> quad % 2 * 4 & 15 * kEachByte;
    if constexpr (kBits > 4) {
      const int at = quad * (kBits - 4);  // Counted in the bits of one byte of each word.
      codes |= (high[at / 8] >> at % 8 & ((1U << (kBits - 4)) - 1) * kEachByte) << 4;
    }
    return ByteLess(codes, column % 4, kZero);
  }
}

}  // namespace tandem::cuda
