#pragma once

// One block of a product of up to 16 rows in bfloat16.
//
// A sum is one chain, so only a warp for each 16 features can multiply. To keep up with the memory
// those two warps do nothing else. Two more fetch rows, and four fetch weights and widen any codes.
// All meet once in each turn.

#include "kernels/cuda/products/code_tile.h"
#include "kernels/cuda/products/tile_writer.h"

namespace tandem::cuda {

template <bool kCodes>
class NarrowBlock {
 public:
  // For experts, the kernels before this one must have ended.
  TANDEM_DEVICE NarrowBlock(const Product& product, int block)
      : p_(product),
        share_(TilingOf(Width::kNarrow).ShareOf(product, block)),
        turns_(DivideUp(product.weights.columns, kColumns)),
        codes_(product.weights, share_.matrix, share_.first_feature,
               ThreadIndex() % kWeightThreads) {}

  // Weights never change, so the first are fetched while the kernel before may still run.
  TANDEM_DEVICE void Run() {
    if (share_.row_count() == 0) return;
    if (fetches_weights()) {
      TANDEM_KEEP_LOOP
      for (int turn = 0; turn < kWeightStages - 1; ++turn) FetchWeights(turn);
    } else if (fetches_rows()) {
      if constexpr (kCodes) PrefetchFirstTurns();
      FindRows();
    }
    AwaitEarlierKernels();
    if (fetches_rows()) {
      TANDEM_KEEP_LOOP
      for (int turn = 0; turn < kRowStages - 1; ++turn) FetchRows(turn);
    }
    const TileWriter writer(p_, share_.matrix, share_.first_feature + warp_feature(), Lane());

    Floats sums[kRowTiles] = {};
    for (int turn = -kWidenedAhead; turn < turns_; ++turn) {
      if (fetches_weights()) WaitForCopies<kWeightStages - 2>();
      if (fetches_rows() && turn >= 0) WaitForCopies<kRowStages - 2>();
      SyncBlock();  // This turn's stages are ready, and all have left the last one's.
      if (fetches_weights()) {
        FetchWeights(turn + kWidenedAhead + kWeightStages - 1);
        if constexpr (kCodes) Widen(turn + 1);
      } else if (turn < 0) {
        continue;
      } else if (fetches_rows()) {
        FetchRows(turn + kRowStages - 1);
        if constexpr (kCodes) PrefetchLaterTurns(turn);
      } else if (share_.row_count() <= kTileRows) {
        Multiply<1>(turn, sums);
      } else {
        Multiply<kRowTiles>(turn, sums);
      }
    }
    if (Warp() < kMultiplyingWarps) writer.Write(share_.rows, sums);
  }

 private:
  static constexpr int kFeatures = TilingOf(Width::kNarrow).features;
  static constexpr int kRows = TilingOf(Width::kNarrow).rows;
  static constexpr int kColumns = TilingOf(Width::kNarrow).columns;
  static constexpr int kRowTiles = kRows / kTileRows;
  static constexpr int kWeightStages = WeightStages(Width::kNarrow);
  static constexpr int kWidenedAhead = kCodes ? 1 : 0;  // Turns.
  static constexpr int kMultiplyingWarps = kFeatures / kTileFeatures;
  static constexpr int kRowWarps = 2;
  static constexpr int kWeightWarps = 4;
  static constexpr int kWeightThreads = kWeightWarps * kWarpLanes;
  static constexpr int kPrefetchTurns = 8;  // Of one feature, that are prefetched at once,
  static constexpr int kPrefetchLead = 2;   // at least so many turns before the ring takes them.
  static_assert((kMultiplyingWarps + kRowWarps + kWeightWarps) * kWarpLanes == kProductThreads);
  static_assert(kColumns == 8 * kWarpLanes && kFeatures == kWarpLanes);

  using RowTile = SharedTile<kRows, kColumns>;
  using WeightTile = SharedTile<kFeatures, kColumns>;
  using Codes = CodeTile<kFeatures, kColumns>;

  TANDEM_DEVICE static bool fetches_weights() { return Warp() >= kMultiplyingWarps + kRowWarps; }
  TANDEM_DEVICE static bool fetches_rows() {
    return Warp() >= kMultiplyingWarps && !fetches_weights();
  }
  TANDEM_DEVICE static int warp_feature() { return Warp() % kMultiplyingWarps * kTileFeatures; }

  TANDEM_DEVICE static RowTile Rows(unsigned turn) {
    return {Shared<std::byte>() + turn % kRowStages * RowTile::kBytes};
  }
  TANDEM_DEVICE static WeightTile Weights(unsigned turn) {
    constexpr int kTiles = kCodes ? WidenedTiles(Width::kNarrow) : kWeightStages;
    return {Shared<std::byte>() + kRowStages * RowTile::kBytes +
            turn % kTiles * WeightTile::kBytes};
  }
  TANDEM_DEVICE static Codes CodesOf(unsigned turn) {
    return {Weights(0).data + WidenedTiles(Width::kNarrow) * WeightTile::kBytes +
            turn % kWeightStages * Codes::kBytes};
  }

  // Columns come in whole slabs, and those of later slabs are neither fetched nor multiplied.
  TANDEM_DEVICE bool HasSlabOf(int turn, int column) const {
    return turn * kColumns + column / kSlabColumns * kSlabColumns < p_.weights.columns;
  }

  TANDEM_DEVICE void FindRows() {
    TANDEM_UNROLL
    for (int i = 0; i < kRows / kRowWarps; ++i) {
      const int row = Min(i * kRowWarps + Warp() % kRowWarps, share_.row_count() - 1);
      inputs_[i] = p_.Input(share_.matrix, share_.rows.first + row);
    }
  }

  // This and the next make one group of copies each. A warp copies a row at a time.
  TANDEM_DEVICE void FetchRows(int turn) const {
    if (HasSlabOf(turn, 8 * Lane())) {
      const int column = turn * kColumns + 8 * Lane();
      const bool has_column = column < p_.weights.columns;
      TANDEM_UNROLL
      for (int i = 0; i < kRows / kRowWarps; ++i) {
        const int row = i * kRowWarps + Warp() % kRowWarps;
        if (row >= share_.row_count()) break;
        CopyAsync(Rows(turn).At(row, 8 * Lane()), inputs_[i] + (has_column ? 2 * column : 0),
                  has_column);
      }
    }
    CommitCopies();
  }

  TANDEM_DEVICE void FetchWeights(int turn) const {
    if constexpr (kCodes) {
      if (turn < turns_) codes_.Fetch(turn * kColumns, CodesOf(turn));
    } else if (HasSlabOf(turn, 8 * Lane())) {
      const std::byte* from =
          p_.weights.Row(share_.matrix, share_.first_feature) + 2 * (turn * kColumns + 8 * Lane());
      TANDEM_UNROLL
      for (int first = 0; first < kFeatures; first += kWeightWarps) {
        const int feature = first + Warp() % kWeightWarps;
        CopyAsync(Weights(turn).At(feature, 8 * Lane()), from + feature * p_.weights.pitch, true);
      }
    }
    CommitCopies();
  }

  // Codes are so small that the ring holds too few to keep the memory busy. So the lanes that fetch
  // rows also ask for codes to be brought into the L2 cache. Each has one feature, and one turn in
  // every kPrefetchTurns.
  TANDEM_DEVICE static bool prefetches() { return Lane() % kRowWarps == Warp() % kRowWarps; }
  TANDEM_DEVICE static int prefetch_turn() { return Lane() / (kFeatures / kPrefetchTurns); }

  // Turns count from the first that the ring does not start with.
  TANDEM_DEVICE void Prefetch(int first_turn, int end_turn) const {
    const int turn_bytes = kColumns / 8 * LowBits(p_.weights.bits);
    const int first = (kWeightStages - 1 + first_turn) * turn_bytes;
    const int end = Min((kWeightStages - 1 + end_turn) * turn_bytes, p_.weights.pitch);
    if (first >= end) return;
    PrefetchToL2(p_.weights.Row(share_.matrix, share_.first_feature + Lane()) + first, end - first);
  }

  TANDEM_DEVICE void PrefetchFirstTurns() const {
    if (!prefetches()) return;
    Prefetch(0, prefetch_turn() + kPrefetchLead);
    if (Lane() != 0) return;
    // The factors lie column by column, so each block asks for a share of them all.
    const size_t start = p_.weights.factors[kGroupScale].start;
    const int feature_bytes = static_cast<int>(p_.weights.bytes - start) / p_.weights.stored_rows();
    PrefetchToL2(p_.weights.Row(share_.matrix, 0) + start + share_.first_feature * feature_bytes,
                 kFeatures * feature_bytes);
  }

  TANDEM_DEVICE void PrefetchLaterTurns(int turn) const {
    if (!prefetches() || turn % kPrefetchTurns != prefetch_turn()) return;
    Prefetch(turn + kPrefetchLead, turn + kPrefetchLead + kPrefetchTurns);
  }

  // A lane for each feature.
  TANDEM_DEVICE void Widen(int turn) const {
    WithQuantizedType(p_.weights.type, [&]<DType kType> {
      TANDEM_KEEP_LOOP
      for (int slab = Warp() % kWeightWarps; slab < Codes::kSlabs; slab += kWeightWarps) {
        if (!HasSlabOf(turn, slab * kSlabColumns)) break;
        CodesOf(turn).template Widen<kType>(p_.weights, turn * kColumns, Lane(), slab, /*plane=*/0,
                                            Weights(turn));
      }
    });
  }

  // A whole turn has no branch, so that its loads can run ahead of the chain.
  template <int kTiles>
  TANDEM_DEVICE void Multiply(int turn, Floats* sums) const {
    if (HasSlabOf(turn, kColumns - 1)) {
      TANDEM_UNROLL
      for (int column = 0; column < kColumns; column += kSlabColumns) {
        MultiplySlab<kTiles>(turn, column, sums);
      }
      return;
    }
    TANDEM_KEEP_LOOP
    for (int column = 0; HasSlabOf(turn, column); column += kSlabColumns) {
      MultiplySlab<kTiles>(turn, column, sums);
    }
  }

  // The last row stands in for those that are missing.
  template <int kTiles>
  TANDEM_DEVICE void MultiplySlab(int turn, int column, Floats* sums) const {
    Words rows[kTiles];  // The right operands of both halves of the slab.
    TANDEM_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      const int row = Min(tile * kTileRows + Lane() % 8, share_.row_count() - 1);
      rows[tile] = LoadMatrices(Rows(turn).At(row, Lane() / 8 * 8, 0, column));
    }
    TANDEM_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Words weights = LoadMatrices(
          Weights(turn).At(warp_feature() + Lane() % 16, Lane() / 16 * 8, 0, column + half * 16));
      TANDEM_UNROLL
      for (int tile = 0; tile < kTiles; ++tile) {
        Mma(sums[tile], weights, rows[tile].at[2 * half], rows[tile].at[2 * half + 1]);
      }
    }
  }

  const Product& p_;
  const BlockShare share_;
  const int turns_;
  const CodeFetcher<kFeatures, kColumns, kWeightThreads> codes_;
  const std::byte* inputs_[kRows / kRowWarps] = {};  // The rows that this thread fetches.
};

}  // namespace tandem::cuda
