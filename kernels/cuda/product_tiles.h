#pragma once

// The parts of a matrix product. Weights are the left operand of Mma and eight rows the right, so a
// lone row wastes the least. A result tile is [16 features, 8 rows].

#include "kernels/cuda/weight_formats.h"

namespace tandem::cuda {

inline constexpr int kTileRows = 8;
inline constexpr int kNarrowThreads = kSplits * kWarpLanes;

// How many terms a product has when its rows are split into `planes`.
TANDEM_HOST_DEVICE inline int TermsOf(const MatrixView& weights, int planes) {
  return planes + weights.planes - 1;
}

// This lane's eight columns of a slab of `row`, in bfloat16. A null row is zeros.
TANDEM_DEVICE Words LoadSlab(const float* row, int columns, int slab, int plane) {
  const int first = slab * kSlabColumns + Lane() % 4 * 8;
  Floats halves[2] = {};
  if (row != nullptr && first + 8 <= columns && reinterpret_cast<uintptr_t>(row) % 16 == 0) {
    halves[0] = reinterpret_cast<const Floats*>(row + first)[0];
    halves[1] = reinterpret_cast<const Floats*>(row + first)[1];
  } else if (row != nullptr) {
    TANDEM_UNROLL
    for (int i = 0; i < 8; ++i) halves[i / 4].at[i % 4] = first + i < columns ? row[first + i] : 0;
  }
  Words words;
  TANDEM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Floats& half = halves[i / 2];
    words.at[i] = PackPlane(half.at[i % 2 * 2], half.at[i % 2 * 2 + 1], plane);
  }
  return words;
}

// Adds one slab of a panel times eight rows to the panel's two result tiles.
TANDEM_DEVICE void MultiplySlab(const Fragments& weights, const Words& rows, Floats (&sums)[2]) {
  Mma(sums[0], weights[0], rows.at[0], rows.at[1]);
  Mma(sums[1], weights[1], rows.at[0], rows.at[1]);
  Mma(sums[0], weights[2], rows.at[2], rows.at[3]);
  Mma(sums[1], weights[3], rows.at[2], rows.at[3]);
}

TANDEM_DEVICE void AddTile(const Floats& addend, Floats& sum) {
  TANDEM_UNROLL
  for (int i = 0; i < 4; ++i) sum.at[i] += addend.at[i];
}

// bound * tanh(x / bound), by its series where the exponential would cancel.
TANDEM_DEVICE float Bounded(float x, float bound) {
  if (bound == 0) return x;
  const float t = x / bound;
  const float square = t * t;
  if (square < 0.01F) return x * fmaf(square, fmaf(square, 2.0F / 15, -1.0F / 3), 1);
  return bound * (2 * Sigmoid(2 * t) - 1);
}

TANDEM_DEVICE float Activate(const Activation& activation, float gate, float value) {
  if (activation.limit > 0) {
    gate = Min(gate, activation.limit);
    value = Min(Max(value, -activation.limit), activation.limit);
  }
  return Bounded(gate, activation.gate_bound) * Sigmoid(gate) *
         Bounded(value, activation.value_bound);
}

// Finishes this lane's part of the matrix's result tile number `tile`. `output_row(r)` is where the
// tile's row r goes, or null.
template <class OutputRow>
TANDEM_DEVICE void StoreTile(const MatrixView& weights, const float* bias, int tile,
                             const Floats& sums, OutputRow output_row) {
  const int outputs = weights.outputs;
  const int feature = tile * (weights.gated ? 8 : 16) + Lane() / 4;
  if (feature >= outputs) return;
  const bool has_second = weights.gated || feature + 8 < outputs;
  TANDEM_UNROLL
  for (int i = 0; i < 2; ++i) {
    float* out = output_row(Lane() % 4 * 2 + i);
    if (out == nullptr) continue;
    float first = sums.at[i];
    float second = sums.at[2 + i];
    if (bias != nullptr) {
      first += bias[feature];
      if (has_second) second += bias[feature + (weights.gated ? outputs : 8)];
    }
    out[feature] = weights.gated ? Activate(weights.activation, first, second) : first;
    if (!weights.gated && has_second) out[feature + 8] = second;
  }
}

constexpr int NarrowSharedBytes(int row_tiles) {
  return kSplits * row_tiles * 2 * kWarpLanes * sizeof(Floats);
}

// One panel times a few rows, by a block of kNarrowThreads with a warp for each split. Its speed is
// that of the memory, so each warp asks for several slabs before it uses the first.
//
// `load(row_tile, slab, plane)` gives what LoadSlab would, and `store(tile, row_tile, sums)` takes
// a lane's results. Only the first `row_tiles` are computed.
template <class Format, int kRowTiles, class Load, class Store>
TANDEM_DEVICE void MultiplyNarrow(const MatrixView& weights, int panel, int terms, int row_tiles,
                                  Load load, Store store) {
  constexpr int kBatch = 4;
  const int begin = Warp() * weights.split_slabs();
  const int end = Min(begin + weights.split_slabs(), weights.slabs());
  Floats sums[kRowTiles][2] = {};
  for (int term = terms - 1; term >= 0; --term) {
    for (int slab = begin; slab < end; slab += kBatch) {
      typename Format::Slab stored[kBatch];
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int at = Min(slab + i, end - 1);
        const Words* from = reinterpret_cast<const Words*>(weights.data) + Lane() +
                            weights.Offset(panel, at, LeftPlane(term));
        TANDEM_UNROLL
        for (int w = 0; w < Format::kWords; ++w)
          stored[i].words[w] = LoadOnce(from + w * kWarpLanes);
        stored[i].scales = Format::LoadScales(weights, panel, at);
      }
      Fragments fragments[kBatch] = {};
      TANDEM_UNROLL
      for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
        if (row_tile > 0 && row_tile >= row_tiles) continue;
        Words rows[kBatch];
        TANDEM_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          rows[i] = load(row_tile, Min(slab + i, end - 1), RightPlane(term));
        }
        TANDEM_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (slab + i >= end) continue;
          if (row_tile == 0) Format::Widen(stored[i], LeftPlane(term), fragments[i]);
          MultiplySlab(fragments[i], rows[i], sums[row_tile]);
        }
      }
    }
  }

  auto* parts = Shared<Floats>();  // [kSplits, kRowTiles, 2, kWarpLanes]
  constexpr int kTiles = 2 * kRowTiles;
  static_assert(kTiles <= kSplits, "a warp finishes each tile");
  TANDEM_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    parts[(Warp() * kTiles + tile) * kWarpLanes + Lane()] = sums[tile / 2][tile % 2];
  }
  SyncBlock();
  if (Warp() < kTiles) {
    Floats total = {};
    TANDEM_UNROLL
    for (int split = 0; split < kSplits; ++split) {
      AddTile(parts[(split * kTiles + Warp()) * kWarpLanes + Lane()], total);
    }
    store(2 * panel + Warp() % 2, Warp() / 2, total);
  }
}

}  // namespace tandem::cuda
