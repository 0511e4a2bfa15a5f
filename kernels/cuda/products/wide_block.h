#pragma once

// One block of a portable product of many rows, or of any in float32.

#include "kernels/cuda/products/code_tile.h"
#include "kernels/cuda/products/tile_writer.h"

namespace tandem::cuda {

template <Width kWidth, bool kCodes>
class WideBlock {
 public:
  // For experts, the kernels before this one must have ended.
  TANDEM_DEVICE WideBlock(const Product& product, int block)
      : p_(product),
        share_(TilingOf(kWidth).ShareOf(product, block)),
        codes_(product.weights, share_.matrix, share_.first_feature, ThreadIndex()) {}

  TANDEM_DEVICE void Run() {
    if (row_count() == 0) return;
    // Weights never change, so the first are fetched while the kernel before may still run. They
    // all belong to the first group of copies.
    Turn ahead = FirstTurn();
    for (int stage = 0; stage < kStages - 1; ++stage, Advance(ahead)) FetchWeights(ahead, stage);
    AwaitEarlierKernels();
    FindRows();
    ahead = FirstTurn();
    for (int stage = 0; stage < kStages - 1; ++stage, Advance(ahead)) FetchRows(ahead, stage);

    Tiles totals = {};
    Tiles sums = {};
    int stage = 0;
    for (Turn turn = FirstTurn(); turn.term >= 0; stage = stage + 1 < kStages ? stage + 1 : 0) {
      WaitForCopies<kStages - 2>();
      SyncBlock();  // This turn's stage has come, and all have left the last one's.
      const int free_stage = (stage > 0 ? stage : kStages) - 1;
      FetchWeights(ahead, free_stage);
      FetchRows(ahead, free_stage);
      Advance(ahead);
      if constexpr (kCodes) {
        Widen(turn, stage);
        SyncBlock();
      }
      if (multiplies()) Multiply(turn, stage, sums);
      Advance(turn);
      const bool part_ends = p_.in.planes == 2 && turn.column % kPartColumns == 0;
      if (part_ends || turn.column == 0) EndPart(sums, totals);
    }
    if (multiplies()) Store(totals);
  }

 private:
  static constexpr Tiling kTiling = TilingOf(kWidth);
  static constexpr int kFeatures = kTiling.features;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kColumns = kTiling.columns;
  static constexpr int kStages = kRowStages;
  // Each warp's part of the result.
  static constexpr int kFeatureTiles = kWidth == Width::kWide ? 4 : 1;
  static constexpr int kRowTiles = kWidth == Width::kWide ? 4 : 2;
  static constexpr int kFeatureWarps = kFeatures / (kFeatureTiles * kTileFeatures);
  // Threads move 16 bytes at a time, and so this many rows of bfloat16 all together.
  static constexpr int kPieces = kColumns / 8;
  static constexpr int kRowsAtOnce = kProductThreads / kPieces;
  static_assert(kPartColumns % kColumns == 0 && kRows % kRowsAtOnce == 0);

  using RowTile = SharedTile<kRows, kColumns>;
  using WeightTile = SharedTile<kFeatures, kColumns>;
  using Codes = CodeTile<kFeatures, kColumns>;
  using Tiles = Floats[kFeatureTiles][kRowTiles];

  // The columns that one stage holds, of one term. There is none once `term` is negative.
  struct Turn {
    int term;
    int column;
  };

  TANDEM_DEVICE Turn FirstTurn() const { return {p_.in.planes + p_.weights.planes - 2, 0}; }
  TANDEM_DEVICE void Advance(Turn& turn) const {
    turn.column += kColumns;
    if (turn.column >= p_.weights.columns) turn = {turn.term - 1, 0};
  }

  TANDEM_DEVICE static std::byte* Rows(int stage) {
    return Shared<std::byte>() + stage * RowTile::kBytes;
  }
  TANDEM_DEVICE static WeightTile Widened(int stage) {
    return {Rows(kStages) + (kCodes ? 0 : stage * WeightTile::kBytes)};
  }
  TANDEM_DEVICE static Codes CodesOf(int stage) {
    return {Rows(kStages) + WeightTile::kBytes + stage * Codes::kBytes};
  }

  // Which 16 bytes this thread moves, in the first kRowsAtOnce rows.
  TANDEM_DEVICE static int own_row() { return static_cast<unsigned>(ThreadIndex()) / kPieces; }
  TANDEM_DEVICE static int own_column() {
    return static_cast<unsigned>(ThreadIndex()) % kPieces * 8;
  }
  // Where this warp's part of the result starts, within the block's.
  TANDEM_DEVICE static int warp_feature() {
    return Warp() % kFeatureWarps * kFeatureTiles * kTileFeatures;
  }
  TANDEM_DEVICE static int warp_row() { return Warp() / kFeatureWarps * kRowTiles * kTileRows; }

  TANDEM_DEVICE int row_count() const { return share_.row_count(); }
  TANDEM_DEVICE int feature_count() const { return share_.feature_count; }
  TANDEM_DEVICE bool multiplies() const {
    return warp_row() < row_count() && warp_feature() < feature_count();
  }
  // Columns come in whole slabs, and those of later slabs are neither fetched nor multiplied.
  TANDEM_DEVICE bool HasSlabOf(const Turn& turn, int column) const {
    return turn.column + column / kSlabColumns * kSlabColumns < p_.weights.columns;
  }

  TANDEM_DEVICE void FindRows() {
    TANDEM_UNROLL
    for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
      inputs_[i] = p_.Input(
          share_.matrix, Min(share_.rows.first + i * kRowsAtOnce + own_row(), share_.rows.end - 1));
    }
  }

  // This ends a group of copies. Rows past the last fill its tile with zeros.
  TANDEM_DEVICE void FetchRows(const Turn& turn, int stage) const {
    if (turn.term >= 0 && HasSlabOf(turn, own_column())) {
      const int column = turn.column + own_column();
      const bool has_column = column < p_.weights.columns;
      const int offset = RightPlane(turn.term) * p_.in.plane_bytes + (has_column ? 2 * column : 0);
      TANDEM_UNROLL
      for (int i = 0; i < kRows / kRowsAtOnce; ++i) {
        const int row = i * kRowsAtOnce + own_row();
        if (row / kTileRows * kTileRows >= row_count()) continue;
        CopyAsync(RowTile{Rows(stage)}.At(row, own_column()), inputs_[i] + offset,
                  has_column && row < row_count());
      }
    }
    CommitCopies();
  }

  TANDEM_DEVICE void FetchWeights(const Turn& turn, int stage) const {
    if (turn.term < 0) return;
    if constexpr (kCodes) {
      codes_.Fetch(turn.column, CodesOf(stage));
    } else if (HasSlabOf(turn, own_column())) {
      const std::byte* from =
          p_.weights.Row(share_.matrix, share_.first_feature, LeftPlane(turn.term)) +
          2 * (turn.column + own_column());
      TANDEM_UNROLL
      for (int i = 0; i < kFeatures / kRowsAtOnce; ++i) {
        const int feature = i * kRowsAtOnce + own_row();
        if (feature >= feature_count()) continue;
        CopyAsync(Widened(stage).At(feature, own_column()), from + feature * p_.weights.pitch,
                  true);
      }
    }
  }

  // A thread for each slab of each feature.
  TANDEM_DEVICE void Widen(const Turn& turn, int stage) const {
    static_assert(kFeatures * Codes::kSlabs <= kProductThreads);
    const int feature = ThreadIndex() % kFeatures;
    const int slab = ThreadIndex() / kFeatures;
    if (slab >= Codes::kSlabs || feature >= feature_count()) return;
    if (!HasSlabOf(turn, slab * kSlabColumns)) return;
    WithQuantizedType(p_.weights.type, [&]<DType kType> {
      CodesOf(stage).template Widen<kType>(p_.weights, turn.column, feature, slab,
                                           LeftPlane(turn.term), Widened(stage));
    });
  }

  TANDEM_DEVICE bool HasFeatureTile(int tile) const {
    return tile == 0 || warp_feature() + tile * kTileFeatures < feature_count();
  }
  TANDEM_DEVICE bool HasRowTile(int tile) const {
    return tile == 0 || warp_row() + tile * kTileRows < row_count();
  }

  TANDEM_DEVICE void Multiply(const Turn& turn, int stage, Tiles& sums) const {
    TANDEM_UNROLL
    for (int column = 0; column < kColumns; column += kSlabColumns) {
      if (!HasSlabOf(turn, column)) break;
      Words rows[kRowTiles] = {};  // The right operands of both halves of the slab.
      TANDEM_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        if (!HasRowTile(r)) continue;
        rows[r] = LoadMatrices(RowTile{Rows(stage)}.At(warp_row() + Lane() % 8, Lane() / 8 * 8,
                                                       r * kTileRows, column));
      }
      TANDEM_UNROLL
      for (int i = 0; i < 2 * kFeatureTiles; ++i) {
        const int half = i / kFeatureTiles;
        const int tile = i % kFeatureTiles;
        if (!HasFeatureTile(tile)) continue;
        const Words weights =
            LoadMatrices(Widened(stage).At(warp_feature() + Lane() % 16, Lane() / 16 * 8,
                                           tile * kTileFeatures, column + half * 16));
        TANDEM_UNROLL
        for (int r = 0; r < kRowTiles; ++r) {
          if (!HasRowTile(r)) continue;
          Mma(sums[tile][r], weights, rows[r].at[2 * half], rows[r].at[2 * half + 1]);
        }
      }
    }
  }

  TANDEM_DEVICE static void EndPart(Tiles& sums, Tiles& totals) {
    TANDEM_UNROLL
    for (int i = 0; i < kFeatureTiles * kRowTiles * 4; ++i) {
      float& sum = sums[i / 4 / kRowTiles][i / 4 % kRowTiles].at[i % 4];
      totals[i / 4 / kRowTiles][i / 4 % kRowTiles].at[i % 4] += sum;
      sum = 0;
    }
  }

  TANDEM_DEVICE void Store(const Tiles& totals) const {
    TANDEM_UNROLL
    for (int tile = 0; tile < kFeatureTiles; ++tile) {
      const int feature = share_.first_feature + warp_feature() + tile * kTileFeatures;
      TileWriter(p_, share_.matrix, feature, Lane())
          .Write({share_.rows.first + warp_row(), share_.rows.end}, totals[tile]);
    }
  }

  const Product& p_;
  const BlockShare share_;
  const CodeFetcher<kFeatures, kColumns, kProductThreads> codes_;
  const std::byte* inputs_[kRows / kRowsAtOnce];  // The rows that this thread fetches.
};

}  // namespace tandem::cuda
