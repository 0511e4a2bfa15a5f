#pragma once

// How a product gets each type of weight. A format's Slab is a lane's share of one slab of a panel,
// as it is stored. Widen makes one plane of it into the left operands of Mma.

#include "kernels/cuda/device.h"
#include "kernels/cuda/matrix.h"

namespace tandem::cuda {

using Fragments = Words[MatrixView::kFragments];

template <int kWords, class Scales>
struct StoredSlab {
  Words words[kWords];
  Scales scales;  // Of the lane's four rows.
};

struct BFloat16Format {
  static constexpr int kWords = 4;
  struct Scales {};
  using Slab = StoredSlab<kWords, Scales>;

  static TANDEM_DEVICE Scales LoadScales(const MatrixView& /*matrix*/, int /*panel*/,
                                         int /*slab*/) {
    return {};
  }

  static TANDEM_DEVICE void Widen(const Slab& slab, int /*plane*/, Fragments& fragments) {
    TANDEM_UNROLL
    for (int f = 0; f < kWords; ++f) fragments[f] = slab.words[f];
  }
};

// Scales each weight before it is rounded, so a quantised matrix gives the bits of its float32
// twin. `weight(row, column)` is one of the lane's four rows by eight columns.
template <class Weight>
TANDEM_DEVICE void PackFragments(Weight weight, int plane, Fragments& fragments) {
  TANDEM_UNROLL
  for (int i = 0; i < 4 * MatrixView::kFragments; ++i) {
    const int row = i / 4 % 2 * 2 + i % 2;
    const int column = i / 8 * 4 + i % 4 / 2 * 2;
    fragments[i / 4].at[i % 4] = PackPlane(weight(row, column), weight(row, column + 1), plane);
  }
}

// Code number `index` of a word, with its sign, exponent and mantissa moved to a float's. That is
// too small by the difference of the exponents' biases, and is subnormal when the code is.
template <int kExponentBits, int kMantissaBits>
TANDEM_DEVICE float Unbiased(uint32_t codes, int index) {
  constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  constexpr uint32_t kMask = 1U << 31 | ((1U << (kBits - 1)) - 1) << (23 - kMantissaBits);
  const auto top = static_cast<int32_t>(codes << (32 - kBits * (index + 1)));
  return FloatOf(top >> (8 - kExponentBits) & kMask);
}

struct Float8Code {
  static TANDEM_DEVICE float Value(uint32_t codes, int index, float scale) {
    return Unbiased<4, 3>(codes, index) * (scale * 0x1p120F);  // Loading keeps scales below 2^8.
  }
};

// The code, offset by 128, is put in the low bits of 2^23: a conversion is several times slower.
struct Int8Code {
  static TANDEM_DEVICE float Value(uint32_t codes, int index, float scale) {
    return (FloatOf((codes >> 8 * index & 255) ^ 0x4B000080) - (0x1p23F + 128)) * scale;
  }
};

template <class Code>
struct ByteFormat {
  static constexpr int kWords = 2;
  using Scales = Floats;
  using Slab = StoredSlab<kWords, Scales>;

  static TANDEM_DEVICE Scales LoadScales(const MatrixView& matrix, int panel, int slab) {
    return reinterpret_cast<const Scales*>(matrix.ScalesOf(panel, slab))[Lane() / 4];
  }

  static TANDEM_DEVICE void Widen(const Slab& slab, int plane, Fragments& fragments) {
    const auto weight = [&](int row, int column) {
      return Code::Value(slab.words[row / 2].at[row % 2 * 2 + column / 4], column % 4,
                         slab.scales.at[row]);
    };
    PackFragments(weight, plane, fragments);
  }
};

struct Float4Format {
  static constexpr int kWords = 1;
  using Scales = uint32_t;
  using Slab = StoredSlab<kWords, Scales>;

  static TANDEM_DEVICE Scales LoadScales(const MatrixView& matrix, int panel, int slab) {
    return reinterpret_cast<const Scales*>(matrix.ScalesOf(panel, slab))[Lane() / 4];
  }

  static TANDEM_DEVICE float Value(uint32_t codes, int index, uint32_t scale) {
    return Unbiased<2, 1>(codes, index) * 0x1p126F * FloatOf((scale & 255) << 23);
  }

  static TANDEM_DEVICE void Widen(const Slab& slab, int /*plane*/, Fragments& fragments) {
    const auto weight = [&](int row, int column) {
      return Value(slab.words[0].at[row], column, slab.scales >> 8 * row);
    };
    PackFragments(weight, 0, fragments);
  }
};

// Calls `use` with the format of the matrix.
template <class Use>
void WithFormat(const MatrixView& matrix, Use use) {
  if (matrix.type == DType::kFloat8) return use(ByteFormat<Float8Code>());
  if (matrix.type == DType::kInt8) return use(ByteFormat<Int8Code>());
  if (matrix.type == DType::kMxFloat4) return use(Float4Format());
  use(BFloat16Format());
}

}  // namespace tandem::cuda
