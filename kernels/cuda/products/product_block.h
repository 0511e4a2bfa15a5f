#pragma once

// One block of a portable product.

#include "kernels/cuda/products/levels.h"
#include "kernels/cuda/products/tile_writer.h"
#include "kernels/cuda/products/tiling.h"
#include "kernels/cuda/shared_tile.h"
#include "kernels/formats/codes.h"

namespace tandem::cuda {

template <Width kWidth, bool kCodes>
class ProductBlock {
 public:
  // For experts, the kernels before this one must have ended.
  TANDEM_DEVICE ProductBlock(const Product& product, int block) : p_(product) {
    const int row_blocks = TilingOf(kWidth).RowBlocks(p_);
    const int feature_blocks = TilingOf(kWidth).FeatureBlocks(p_);
    first_feature_ = block / row_blocks % feature_blocks * kFeatures;
    if (p_.grouped()) {
      const Batch batch = p_.grouping.batches[block % row_blocks];
      matrix_ = batch.expert;
      rows_ = p_.RowsAt(batch.first, batch.first + batch.count);
    } else {
      matrix_ = block / row_blocks / feature_blocks;
      rows_.first = block % row_blocks * kRows;
      rows_.end = Min(rows_.first + kRows, p_.rows);
    }
  }

  TANDEM_DEVICE void Run() {
    if (rows_.first == rows_.end) return;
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
  static constexpr int kStages = kCodes ? kTiling.code_stages : kTiling.stages;
  static constexpr int kStageBytes = kTiling.stage_bytes(kCodes);
  static constexpr int kWeightBytes = kTiling.weight_bytes(kCodes);
  static constexpr int kFeatureTiles = kTiling.warp_features / kTileFeatures;  // Of a warp.
  static constexpr int kRowTiles = kTiling.warp_rows / kTileRows;
  static constexpr int kFeatureWarps = kFeatures / kTiling.warp_features;
  // Threads move 16 bytes at a time, and so this many rows of bfloat16 all together.
  static constexpr int kPieces = kColumns / 8;
  static constexpr int kRowsAtOnce = kProductThreads / kPieces;
  static_assert(kPartColumns % kColumns == 0 && kRows % kRowsAtOnce == 0);

  using RowTile = SharedTile<kRows, kColumns>;
  using WeightTile = SharedTile<kFeatures, kColumns>;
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
    return Shared<std::byte>() + stage * kStageBytes;
  }
  TANDEM_DEVICE static std::byte* Weights(int stage) { return Rows(stage) + RowTile::kBytes; }
  // A factor's numbers for a column of the stage, one for each feature. Only groups of 16 columns
  // have two in a slab.
  TANDEM_DEVICE static std::byte* Scales(int stage, int column, const FactorView& factor) {
    const bool second = column % kSlabColumns >= factor.columns;
    const int before =
        column / kSlabColumns * kSlabFactorBytes + factor.staged + (second ? factor.size : 0);
    return Weights(stage) + kWeightBytes + before * kFeatures;
  }
  TANDEM_DEVICE static WeightTile Widened(int stage) {
    return {kCodes ? Rows(kStages) : Weights(stage)};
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

  TANDEM_DEVICE int row_count() const { return rows_.end - rows_.first; }
  TANDEM_DEVICE int feature_count() const {
    return Min(p_.weights.stored_rows() - first_feature_, kFeatures);
  }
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
      inputs_[i] = p_.Input(matrix_, Min(rows_.first + i * kRowsAtOnce + own_row(), rows_.end - 1));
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
      FetchCodes(turn, stage);
      FetchScales(turn, stage);
    } else if (HasSlabOf(turn, own_column())) {
      const std::byte* from = p_.weights.Row(matrix_, first_feature_, LeftPlane(turn.term)) +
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

  // Where a turn's codes start in the high plane, in bytes.
  TANDEM_DEVICE int HighStart(const Turn& turn) const {
    return turn.column * (p_.weights.coding.bits - 4) / 8;
  }

  // A feature's codes take kColumns bytes of the stage. Narrow ones have their low plane in the
  // first half, and in the second the pieces of 16 bytes that hold their share of any high plane.
  TANDEM_DEVICE void FetchCodes(const Turn& turn, int stage) const {
    constexpr unsigned kCodePieces = kColumns / 16;
    const int bits = p_.weights.coding.bits;
    const int byte = ThreadIndex() % kCodePieces * 16;
    const int column = bits == 8 ? byte : 2 * byte;
    int start = turn.column * LowBits(bits) / 8 + byte;
    if (column >= kColumns) {
      const int high_byte = byte - kColumns / 2;
      start = HighPlaneStart(p_.weights.columns) + HighStart(turn) / 16 * 16 + high_byte;
      if (high_byte >= kColumns * (bits - 4) / 8 || start >= p_.weights.pitch) return;
    } else if (!HasSlabOf(turn, column)) {
      return;
    }
    const std::byte* from = p_.weights.Row(matrix_, first_feature_) + start;
    for (int feature = ThreadIndex() / kCodePieces; feature < feature_count();
         feature += kProductThreads / kCodePieces) {
      CopyAsync(Weights(stage) + feature * kColumns + byte, from + feature * p_.weights.pitch,
                true);
    }
  }

  // A warp for each half of a slab, of which the second has work only if groups are that short.
  TANDEM_DEVICE void FetchScales(const Turn& turn, int stage) const {
    static_assert(kFeatures * sizeof(float) <= 16 * kWarpLanes);
    static_assert(kColumns / 16 <= kProductThreads / kWarpLanes);
    const int column = Warp() * 16;
    const int byte = 16 * Lane();
    if (column >= kColumns || !HasSlabOf(turn, column)) return;
    TANDEM_UNROLL
    for (int index = 0; index < kFactorCount; ++index) {
      const FactorView& factor = p_.weights.factors[index];
      if (byte >= feature_count() * factor.size) continue;
      if (column % kSlabColumns != 0 && factor.columns >= kSlabColumns) continue;
      CopyAsync(Scales(stage, column, factor) + byte,
                p_.weights.Scale(matrix_, first_feature_, turn.column + column, index) + byte,
                true);
    }
  }

  TANDEM_DEVICE void Widen(const Turn& turn, int stage) const {
    if (!HasSlabOf(turn, own_column())) return;
    for (int feature = own_row(); feature < feature_count(); feature += kRowsAtOnce) {
      *Widened(stage).At(feature, own_column()) = WidenOwnColumns(turn, stage, feature);
    }
  }

  TANDEM_DEVICE Words WidenOwnColumns(const Turn& turn, int stage, int feature) const {
    const MatrixView& weights = p_.weights;
    const Scaling scaling = ScalingOf(weights, [&](int index) {
      const FactorView& factor = weights.factors[index];
      return Scales(stage, own_column(), factor) + feature * factor.size;
    });
    const std::byte* codes = Weights(stage) + feature * kColumns;
    const int plane = LeftPlane(turn.term);
    if (!HasIntegerLevels(weights.type)) {
      const std::byte* own = codes + own_column() * weights.coding.bits / 8;
      return WidenEight(weights.type, own, scaling.scale, plane);
    }
    const std::byte* high = codes + kColumns / 2 + HighStart(turn) % 16;
    const uint32_t first = QuadOfLevels(weights.coding, codes, high, own_column() / 4);
    const uint32_t second = QuadOfLevels(weights.coding, codes, high, own_column() / 4 + 1);
    return PackEight(plane, [&](int i) {
      const float level = ByteLess(i < 4 ? first : second, i % 4, weights.coding.zero);
      return level * scaling.scale + scaling.offset;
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
      const int feature = first_feature_ + warp_feature() + tile * kTileFeatures;
      const TileWriter writer(p_, matrix_, feature, Lane());
      TANDEM_UNROLL
      for (int r = 0; r < kRowTiles; ++r) {
        writer.Write({rows_.first + warp_row() + r * kTileRows, rows_.end}, totals[tile][r]);
      }
    }
  }

  const Product& p_;
  int matrix_;
  int first_feature_;  // A stored row.
  RowSpan rows_;
  const std::byte* inputs_[kRows / kRowsAtOnce];  // The rows that this thread fetches.
};

template <Width kWidth>
TANDEM_DEVICE void MultiplyBlock(const Product& product, int block) {
  if (product.grouped()) AwaitEarlierKernels();
  if (IsQuantized(product.weights.type)) {
    ProductBlock<kWidth, true>(product, block).Run();
  } else {
    ProductBlock<kWidth, false>(product, block).Run();
  }
}

}  // namespace tandem::cuda
