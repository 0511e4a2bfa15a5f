#pragma once

// The kernels that follow a product of adapted rows: Shrink multiplies them by A, and Expand
// multiplies that by B and adds it. Which adapter a row has is data, and no parameter, so one graph
// serves any mix of adapters.

#include "kernels/cuda/context.h"
#include "kernels/tensor.h"

namespace tandem::cuda {

inline constexpr int kAdapterTileRows = 8;  // That share one reading of an adapter's weights.
inline constexpr int kShrinkRanks = 4;      // Rows of A that share one reading of the inputs.

// A LowRankUpdate on the device. Its weights are float32 or bfloat16, as the precision is.
struct DeviceUpdate {
  const void* a = nullptr;  // [rank, columns]
  const void* b = nullptr;  // [rank, rows]: transposed, so that neighbouring threads read together.
  int first_row = 0;
  int rows = 0;
  int rank = 0;  // 0 in an entry that is not used.
  float scale = 0;
};

// Consecutive rows of one range.
struct AdapterTile {
  const DeviceUpdate* updates;  // [products, kMaxUpdates], or null for the base model.
  int first_row;
  int rows;
};

// Some tiles of one product. `shrunk` and `sums` hold only their rows.
struct AdaptedTiles {
  const AdapterTile* tiles;
  int tile_count;
  int first_row;
  int product;
  int updates;  // The most that any adapter of the pass has here.
  Tensor in;
  float* shrunk;  // [rows, updates, rank_room]
  int rank_room;  // A multiple of kShrinkRanks.
  Tensor out;     // Unless the product is gated, it holds the base model's result.
  // Of a gated product: the base model's gates and values in the order of the matrix's stored rows,
  // and what is still to be done to them. Expand finishes all rows, adapted or not.
  Tensor sums;
  const float* bias;
  Activation activation;
};

void ShrinkAndExpand(Context& context, const AdaptedTiles& work);

}  // namespace tandem::cuda
