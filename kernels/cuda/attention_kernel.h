#pragma once

// What the attention kernels and the code that plans their launches agree on.

#include <algorithm>

#include "kernels/cuda/kv_layout.h"

namespace tandem::cuda {

// A query is one head of one row. Those that share a key head are numbered row by row.
inline constexpr int kWarpQueries = 16;
inline constexpr int kMaxAttentionWarps = 8;
inline constexpr int kTileKeys = 32;
static_assert(kWindowAlignment % kTileKeys == 0);
// Keys are split at multiples of this. Each segment gives a partial softmax, and a query's partials
// are merged in order, so it makes no difference which block computed which.
inline constexpr int kSegmentKeys = 128;
// A block's share of the value dimensions. More would not fit in registers.
inline constexpr int kMaxValueDims = 128;
// Rows in shared memory are this many values longer, to spread them over its banks.
inline constexpr int kRowPadding = 8;

// The queries of one block.
struct AttentionItem {
  int range;
  int first_query;
  int queries;
};

// The keys [begin, end) that some query of an item sees.
struct KeySpan {
  int begin;
  int end;

  TANDEM_HOST_DEVICE KeySpan(const AttentionShape& shape, const AttentionItem& item,
                             int first_position, int rows) {
    const int group = shape.heads / shape.kv_heads;
    const int first_end = first_position + item.first_query / group + 1;
    begin = shape.window > 0 && first_end > shape.window ? first_end - shape.window : 0;
    end = first_position +
          (shape.sees_ahead ? rows : (item.first_query + item.queries - 1) / group + 1);
  }

  TANDEM_HOST_DEVICE int first_segment() const { return begin / kSegmentKeys; }
  TANDEM_HOST_DEVICE int segments() const { return DivideUp(end, kSegmentKeys) - first_segment(); }
};

struct AttentionParams {
  AttentionShape shape;
  Tensor qkv;
  Tensor out;
  KvView cache;
  KvLayout layout;
  PassView pass;
  const AttentionItem* items;
  int item_count;
  int queries;  // The most in an item.
  // Tiles of keys and values in shared memory: 2, to fetch one while the other is used, or else 1.
  int stages;
  // If not null, each segment has a block of its own, and a second kernel merges what they leave
  // here: [items, kv_heads, queries, segments, partial_floats()].
  float* partials;
  int segments;

  // The weighted sum of values, the largest score, and the sum of weights.
  TANDEM_HOST_DEVICE int partial_floats() const { return layout.dim + 2; }
};

// The stages of keys and values, and the queries.
inline int AttentionSharedBytes(const KvLayout& layout, int stages, int warps) {
  const int key_row = layout.dim + kRowPadding;
  const int value_row = std::min(layout.dim, kMaxValueDims) + kRowPadding;
  return sizeof(uint16_t) * layout.planes *
         (stages * kTileKeys * (key_row + value_row) + warps * kWarpQueries * key_row);
}

void LaunchAttention(Context& context, const AttentionParams& params);

}  // namespace tandem::cuda
