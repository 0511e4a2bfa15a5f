#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/tensor.h"
#include "proto/sampling/host_device.h"
#include "proto/sampling/portable_math.h"

namespace tandem {

inline constexpr int kPageTokens = 16;
// Attention reads keys in tiles. With a sliding window it may therefore read, though it does not
// use, the keys back to the last multiple of this before the window. Older pages are not touched.
inline constexpr int kWindowAlignment = 64;

// Consecutive rows of a pass that are consecutive positions of one sequence.
struct RowRange {
  int first_row = 0;
  int rows = 0;
  int first_position = 0;
  std::span<const int32_t> pages;  // Position p lies in page pages[p / kPageTokens].

  // The sequence's fixed state, if its model has any. The slot stands at first_position; at
  // position 0 it holds garbage. The pass advances it over all but the last `held_rows` rows, which
  // give their outputs like any other but leave no trace in it.
  int32_t slot = 0;
  int held_rows = 0;
};

// One layer's fixed state. Which slot a row uses is in its range.
struct SlotView {
  std::byte* data = nullptr;  // This layer's part of slot 0.
  size_t slot_stride = 0;     // Bytes, a multiple of 4096.

  SlotView At(size_t offset) const { return {data + offset, slot_stride}; }
};

// One layer's keys and values. The layout inside a page is the backend's own.
struct KvView {
  std::byte* data = nullptr;  // This layer's part of page 0.
  size_t page_stride = 0;     // Bytes.
};

struct AttentionShape {
  int heads = 0;
  int kv_heads = 0;  // Divides heads.
  int head_dim = 0;  // Even.
  int window = 0;    // A row sees this many positions, its own included. 0 means all.
  // A row also sees the later rows of its range, as those of a draft's block do. Any window must
  // then be a block's.
  bool sees_ahead = false;
  // Each head's key and value are cached as E4M3 codes, with a Float8Scale of their own.
  bool fp8_cache = false;
  // The window starts, for all rows of a range, where that of its first row does.
  bool block_window = false;
  // Without a window: a sequence's first positions, which no range that starts after them sees.
  int skipped_keys = 0;

  TANDEM_HOST_DEVICE bool slides() const { return window > 0 && !block_window; }
  // The first position that a row sees, in a range that starts at `first_position`.
  TANDEM_HOST_DEVICE int FirstKey(int first_position, int position) const {
    const int in_window = window == 0 ? 0 : (block_window ? first_position : position) + 1 - window;
    const int unskipped = first_position < skipped_keys ? first_position : skipped_keys;
    return in_window > unskipped ? in_window : unskipped;
  }
};

// Sharpens attention in long contexts: a query is multiplied by 1 + rate * ln(1 + n), where n whole
// periods lie before its position.
struct QueryGrowth {
  TANDEM_HOST_DEVICE bool ActsAt(int position) const { return period > 0 && position >= period; }
  TANDEM_HOST_DEVICE float FactorAt(int position) const {
    const int periods = position / period;
    return 1 + rate * static_cast<float>(portable::Log(1 + periods));
  }

  float rate = 0;
  int period = 0;  // 0 means no growth.
};

// RMS norms over each head of the queries, keys and values. Empty tensors mean none.
struct HeadNorms {
  Tensor query;  // [1, head_dim]
  Tensor key;    // [1, head_dim]
  float epsilon = 0;
  Tensor value;  // [1, head_dim]
  QueryGrowth query_growth;
};

}  // namespace tandem
