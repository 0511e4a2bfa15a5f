#pragma once

// What the attention kernels and the code that plans their launches agree on.

#include <algorithm>

#include "kernels/cuda/attention/kv_layout.h"

namespace tandem::cuda {

// A query is one head of one row. Those that share a key head are numbered row by row.
inline constexpr int kWarpQueries = 16;
inline constexpr int kMaxAttentionWarps = 8;
// The first warps of a block fetch its keys and values. One of a short range has no others.
inline constexpr int kFetchWarps = 4;
inline constexpr int kFetchThreads = 32 * kFetchWarps;
// A range with no more queries than this is short: a decode step, or a check of drafts.
inline constexpr int kMaxShortQueries = 4 * kWarpQueries;
// Keys are split at multiples of this. Each segment gives a partial softmax, and a query's partials
// are merged in order, so it makes no difference which block computed which.
inline constexpr int kSegmentKeys = 256;
// A block's share of the value dimensions. More would not fit in registers.
inline constexpr int kMaxValueDims = 128;

// The sizes of KvLayout::dim that have a kernel on wgmma.
constexpr bool HasWarpGroupKernel(int dim) { return dim == 64 || dim == 128; }

// The keys that a softmax takes in at once. Wider heads leave shared memory for fewer.
TANDEM_HOST_DEVICE constexpr int TileKeys(int dim) { return 64 * 128 / std::max(dim, 128); }
static_assert(kWindowAlignment % TileKeys(0) == 0);

// A block's shared memory is [stages, planes] tiles of keys and values, and then the queries, as
// [warps, planes] tiles. An FP8 cache has one stage, followed by two stages of codes.
TANDEM_HOST_DEVICE constexpr int TileRowBytes(int dim) { return 2 * std::max(dim, 64); }
TANDEM_HOST_DEVICE constexpr int ValueDims(int dim) { return std::min(dim, int{kMaxValueDims}); }
TANDEM_HOST_DEVICE constexpr int PlaneBytes(int dim) {
  return TileKeys(dim) * (TileRowBytes(dim) + TileRowBytes(ValueDims(dim)));
}
TANDEM_HOST_DEVICE constexpr int CodeBytes(int dim) {
  return TileKeys(dim) * (dim + ValueDims(dim) + 2 * static_cast<int>(sizeof(float)));
}
TANDEM_HOST_DEVICE constexpr int KeyTileBytes(const KvLayout& layout, int stages) {
  if (layout.fp8) return PlaneBytes(layout.dim) + 2 * CodeBytes(layout.dim);
  return stages * layout.planes * PlaneBytes(layout.dim);
}
constexpr int AttentionSharedBytes(const KvLayout& layout, int stages, int warps) {
  return KeyTileBytes(layout, stages) +
         warps * layout.planes * kWarpQueries * TileRowBytes(layout.dim);
}

// Of a segment's result: the weighted sum of values, the top score, the sum of weights, and
// padding.
TANDEM_HOST_DEVICE constexpr int PartialFloats(int dim) { return dim + 4; }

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
    begin = shape.FirstKey(first_position, first_position + item.first_query / group);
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
  // If not null, each segment has a block of its own, and the last to finish merges what they leave
  // here: [items, kv_heads, queries, segments, PartialFloats].
  float* partials;
  int* arrivals;  // [items, kv_heads], for LastToArrive.
  int segments;
  const float* sinks;  // Null, or one for each head.
  float scale;         // Turns a score into bits.
  // Whether blocks ask for all their keys while they wait for the kernel before.
  bool prefetches;

  // With room for the queries of so many warps. An item's blocks are neighbours, so that the items
  // start in their order.
  LaunchShape Shape(int warps) const {
    return {.x = item_count * shape.kv_heads * (layout.dim / ValueDims(layout.dim)),
            .y = segments,
            .threads = 32 * std::max(warps, kFetchWarps),
            .shared_bytes = AttentionSharedBytes(layout, stages, warps)};
  }
};

// For a KvLayout::dim. Its parameter is an AttentionParams.
const void* AttentionKernelAddress(int dim, bool short_ranges);

}  // namespace tandem::cuda
