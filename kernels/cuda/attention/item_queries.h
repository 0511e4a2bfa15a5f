#pragma once

// The queries of one item and one key head: where they and their results lie, and what they see.

#include "kernels/cuda/attention/attention_kernel.h"
#include "kernels/cuda/attention/softmax.h"

namespace tandem::cuda {

// Queries are counted within the item. Those that take `own` work on a lane's two: own and own + 8.
struct ItemQueries {
  TANDEM_DEVICE ItemQueries(const AttentionParams& params, int item_index, int key_head)
      : p(params),
        item(p.items[item_index]),
        range(p.pass.ranges[item.range]),
        keys(p.shape, item, range.first_position, range.rows),
        kv_head(key_head) {}

  TANDEM_DEVICE int group() const { return p.shape.heads / p.shape.kv_heads; }
  // Where a query lies in `qkv`, and its result in `out`.
  TANDEM_DEVICE int Row(int query) const {
    return range.first_row + (item.first_query + query) / group();
  }
  TANDEM_DEVICE int Head(int query) const {
    return kv_head * group() + (item.first_query + query) % group();
  }
  TANDEM_DEVICE int Column(int query) const { return Head(query) * p.shape.head_dim; }
  TANDEM_DEVICE const float* Values(int query) const {
    return RowOf(p.qkv, Row(query)) + Column(query);
  }

  // A sink is a first key whose value is 0. This is its score, in bits.
  TANDEM_DEVICE float Sink(int query) const {
    return p.sinks[Head(Min(query, item.queries - 1))] * kLog2OfE;
  }
  TANDEM_DEVICE void StartFromSinks(int own, Normalizer& total) const {
    if (p.sinks == nullptr) return;
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      total.top[i] = Sink(own + 8 * i);
      total.weight[i] = 1;
    }
  }

  TANDEM_DEVICE int LastKey(int query) const {
    if (p.shape.sees_ahead) return keys.end - 1;
    return range.first_position + (item.first_query + query) / group();
  }
  // Unless a window slides, all queries of an item start at the same key.
  TANDEM_DEVICE int FirstKey(int query) const {
    return p.shape.slides() ? LastKey(query) + 1 - p.shape.window : keys.begin;
  }

  // Hides from a lane's queries the keys of a tile that they do not see.
  template <int kTiles>
  TANDEM_DEVICE void Mask(int own, int first_key, Floats (&scores)[kTiles]) const {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int first = FirstKey(own + 8 * i) - first_key - ColumnOfValue(0);
      const int last = LastKey(own + 8 * i) - first_key - ColumnOfValue(0);
      TANDEM_UNROLL
      for (int j = 0; j < 2 * kTiles; ++j) {
        const int key = ColumnOfValue(j) - ColumnOfValue(0);
        if (key < first || key > last) ValueOf(scores, i, j) = -INFINITY;
      }
    }
  }

  // The keys [begin, end) that every query sees. A tile within them needs no mask.
  struct CommonKeys {
    TANDEM_DEVICE bool Hold(int first_key, int count) const {
      return first_key >= begin && first_key + count <= end;
    }
    int begin;
    int end;
  };
  TANDEM_DEVICE CommonKeys common_keys() const {
    return {FirstKey(item.queries - 1), LastKey(0) + 1};
  }

  template <int kValueDims>
  TANDEM_DEVICE void Store(int own, int first_dim, Softmax<kValueDims>& total) const {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (own + 8 * i >= item.queries) continue;
      const int row = Row(own + 8 * i);
      const int column = Column(own + 8 * i);
      const float scale = 1 / total.weight[i];
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 4; j += 2) {
        const int dim = first_dim + ColumnOfValue(j);
        if (dim >= p.shape.head_dim) continue;
        PutPair(ValueOf(total.sums, i, j) * scale, ValueOf(total.sums, i, j + 1) * scale, p.out,
                row, column + dim);
      }
    }
  }

  const AttentionParams& p;
  const AttentionItem item;
  const DeviceRange range;
  const KeySpan keys;
  const int kv_head;
};

}  // namespace tandem::cuda
