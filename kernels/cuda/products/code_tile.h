#pragma once

// A tile of quantised weights on its way through shared memory: its codes and factors are fetched,
// and then widened to bfloat16, a slab of one feature at a time.

#include "kernels/cuda/products/levels.h"
#include "kernels/cuda/products/tiling.h"
#include "kernels/cuda/shared_tile.h"
#include "kernels/formats/codes.h"

namespace tandem::cuda {

// The codes are [pieces of 16 bytes, features + 1]; the gap spreads a feature's pieces over the
// banks. Narrow codes have their low plane in the first half of the pieces, and then the pieces
// that hold their share of any high plane. The factors follow, as [slabs, factors, features], where
// a factor of groups of 16 columns counts twice.
template <int kFeatures, int kColumns>
struct CodeTile {
  static constexpr int kSlabs = kColumns / kSlabColumns;
  static constexpr int kBytes = CodeTileBytes(kFeatures, kColumns);
  static constexpr int kFactorBytes = kSlabFactorBytes * kFeatures;  // Of a slab.

  TANDEM_DEVICE std::byte* Piece(int piece, int feature) const {
    return data + (piece * (kFeatures + 1) + feature) * sizeof(Words);
  }
  TANDEM_DEVICE std::byte* Factors(int slab) const {
    return Piece(2 * kSlabs, 0) + slab * kFactorBytes;
  }

  // Writes one plane of a slab. The tile starts at `first_column` of the matrix.
  template <DType kType>
  TANDEM_DEVICE void Widen(const MatrixView& matrix, int first_column, int feature, int slab,
                           int plane, SharedTile<kFeatures, kColumns> to) const {
    constexpr int kBits = kBitsOf<kType>;
    constexpr int kLowPieces = LowBits(kBits) / 4;
    uint32_t low[4 * kLowPieces];
    TANDEM_UNROLL
    for (int i = 0; i < kLowPieces; ++i) {
      const Words piece = *reinterpret_cast<const Words*>(Piece(slab * kLowPieces + i, feature));
      TANDEM_UNROLL
      for (int j = 0; j < 4; ++j) low[4 * i + j] = piece.at[j];
    }
    constexpr int kHighWords = kBits == 8 ? 0 : kBits - 4;
    uint32_t high[2] = {};
    const int high_byte = first_column * kHighWords / 8 % 16 + slab * kHighWords * 4;
    TANDEM_UNROLL
    for (int i = 0; i < kHighWords; ++i) {
      const std::byte* piece = Piece(kSlabs + high_byte / 16, feature);
      high[i] = reinterpret_cast<const uint32_t*>(piece + high_byte % 16)[i];
    }

    const Scaling<kType> scalings[2] = {ScalingOf<kType>(matrix, feature, slab, 0),
                                        ScalingOf<kType>(matrix, feature, slab, 1)};
    TANDEM_UNROLL
    for (int column = 0; column < kSlabColumns; column += 8) {
      *to.At(feature, slab * kSlabColumns, 0, column) = PackEight(plane, [&](int i) {
        return scalings[column / 16](LevelAt<kType>(low, high, column + i));
      });
    }
  }

  template <DType kType>
  TANDEM_DEVICE Scaling<kType> ScalingOf(const MatrixView& matrix, int feature, int slab,
                                         int half) const {
    constexpr bool kMayDiffer = TraitsOf(kType).least_group < kSlabColumns;
    return Scaling<kType>(matrix, [&](int index, int size) {
      const FactorView& factor = matrix.factors[index];
      const bool second = kMayDiffer && half == 1 && factor.columns < kSlabColumns;
      return Factors(slab) + (factor.staged + (second ? size : 0)) * kFeatures + feature * size;
    });
  }

  std::byte* data;
};

// One of the kThreads threads that fetch the CodeTiles of some features.
template <int kFeatures, int kColumns, int kThreads>
class CodeFetcher {
 public:
  using Tile = CodeTile<kFeatures, kColumns>;

  TANDEM_DEVICE CodeFetcher(const MatrixView& weights, int matrix, int first_feature, int thread)
      : weights_(weights),
        codes_(weights.Row(matrix, first_feature)),
        features_(Min(weights.stored_rows() - first_feature, kFeatures)),
        thread_(thread) {
    TANDEM_UNROLL
    for (int index = 0; index < kFactorCount; ++index) {
      const FactorView& factor = weights.factors[index];
      const int run = factor.size * kFeatures;
      const int after_start = factor_byte() - factor.staged * kFeatures;
      const bool second = factor.columns < kSlabColumns && after_start >= run;
      const int byte = after_start - (second ? run : 0);
      if (byte < 0 || byte >= features_ * factor.size) continue;
      group_bytes_ = weights.stored_rows() * factor.size;
      group_columns_ = factor.columns;
      factors_ = weights.Scale(matrix, first_feature, 0, index) + byte;
      if (second) factors_ += group_bytes_;
    }
  }

  // Starts the copies. Slabs past the matrix's last are left as they are.
  TANDEM_DEVICE void Fetch(int first_column, Tile to) const {
    if (weights_.bits == 8) {
      FetchLowPlane<8>(first_column, to);
    } else {
      FetchLowPlane<4>(first_column, to);
      if (weights_.bits > 4) FetchHighPlane(first_column, to);
    }
    if (factors_ == nullptr) return;
    TANDEM_UNROLL
    for (int first = 0; first < Tile::kSlabs; first += kThreads / kFactorPieces) {
      const int slab = first + thread_ / kFactorPieces;
      const unsigned column = first_column + slab * kSlabColumns;
      if (slab >= Tile::kSlabs || column >= weights_.columns) continue;
      CopyAsync(to.Factors(slab) + factor_byte(), factors_ + column / group_columns_ * group_bytes_,
                true);
    }
  }

 private:
  static constexpr int kFactorPieces = Tile::kFactorBytes / sizeof(Words);
  static_assert(kThreads % kFactorPieces == 0);

  // Which 16 bytes of a slab's factors this thread fetches.
  TANDEM_DEVICE int factor_byte() const { return thread_ % kFactorPieces * sizeof(Words); }

  template <int kBits>
  TANDEM_DEVICE void FetchLowPlane(int first_column, Tile to) const {
    constexpr int kSlabPieces = kBits / 4;
    constexpr int kPieces = Tile::kSlabs * kSlabPieces;
    const int piece = thread_ % kPieces;
    if (first_column + piece / kSlabPieces * kSlabColumns >= weights_.columns) return;
    const std::byte* from = codes_ + (first_column / 8 * kBits + piece * sizeof(Words));
    TANDEM_UNROLL
    for (int first = 0; first < kFeatures; first += kThreads / kPieces) {
      const int feature = first + thread_ / kPieces;
      if (feature >= features_) continue;
      CopyAsync(to.Piece(piece, feature), from + feature * weights_.pitch, true);
    }
  }

  TANDEM_DEVICE void FetchHighPlane(int first_column, Tile to) const {
    constexpr int kMostPieces = kColumns / 64;
    const int high_bits = weights_.bits - 4;
    const int piece = thread_ % kMostPieces;
    const int start =
        HighPlaneStart(weights_.columns) + (first_column * high_bits / 128 + piece) * 16;
    if (piece * 128 >= kColumns * high_bits || start >= weights_.pitch) return;
    for (int feature = thread_ / kMostPieces; feature < features_;
         feature += kThreads / kMostPieces) {
      CopyAsync(to.Piece(Tile::kSlabs + piece, feature), codes_ + feature * weights_.pitch + start,
                true);
    }
  }

  const MatrixView& weights_;
  const std::byte* const codes_;
  const int features_;
  const unsigned thread_;
  // This thread's piece of the first group's factor, or null if it has none.
  const std::byte* factors_ = nullptr;
  unsigned group_bytes_ = 0;
  unsigned group_columns_ = 1;
};

}  // namespace tandem::cuda
