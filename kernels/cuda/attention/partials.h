#pragma once

// Where each segment of keys has a block of its own: the partial results that those blocks leave,
// and how the last of them merges them.

#include "kernels/cuda/attention/item_queries.h"

namespace tandem::cuda {

template <int kDim>
class Partials {
 public:
  TANDEM_DEVICE Partials(const ItemQueries& queries, int item_index)
      : q_(queries), p_(queries.p), head_(item_index * p_.shape.kv_heads + queries.kv_head) {}

  TANDEM_DEVICE int* arrivals() const { return p_.arrivals + head_; }

  template <int kValueDims>
  TANDEM_DEVICE void Store(int own, int first_dim, int segment, Softmax<kValueDims>& total) const {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (own + 8 * i >= q_.item.queries) continue;
      float* to = At(own + 8 * i, segment);
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 4; ++j) {
        to[first_dim + ColumnOfValue(j)] = ValueOf(total.sums, i, j);
      }
      if (Lane() % 4 != 0 || first_dim != 0) continue;
      *reinterpret_cast<Pair*>(to + kDim) = {total.top[i], total.weight[i]};
    }
  }

  // A thread for each four dimensions of each query.
  TANDEM_DEVICE void Merge() const {
    for (int at = ThreadIndex(); at < q_.item.queries * (kDim / 4); at += BlockThreads()) {
      const int query = at / (kDim / 4);
      const int first_dim = at % (kDim / 4) * 4;
      const Floats merged = MergeFour(query, first_dim);
      TANDEM_UNROLL
      for (int i = 0; i < 4; i += 2) {
        if (first_dim + i >= p_.shape.head_dim) continue;
        PutPair(merged.at[i], merged.at[i + 1], p_.out, q_.Row(query),
                q_.Column(query) + first_dim + i);
      }
    }
  }

 private:
  TANDEM_DEVICE float* At(int query, int segment) const {
    const size_t index = (static_cast<size_t>(head_) * p_.queries + query) * p_.segments + segment;
    return p_.partials + index * PartialFloats(kDim);
  }

  TANDEM_DEVICE Floats MergeFour(int query, int first_dim) const {
    constexpr int kBatch = 12;  // Segments that are loaded before any is used.
    const int segments = q_.keys.segments();
    const float* partials = At(query, 0);
    float top = p_.sinks != nullptr ? q_.Sink(query) : kNoTopScore;
    float weight = p_.sinks != nullptr ? 1 : 0;
    Floats sums = {};
    for (int first = 0; first < segments; first += kBatch) {
      Floats own_sums[kBatch];
      Pair tops_and_weights[kBatch];
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float* partial = partials + Min(first + i, segments - 1) * PartialFloats(kDim);
        own_sums[i] = *reinterpret_cast<const Floats*>(partial + first_dim);
        tops_and_weights[i] = *reinterpret_cast<const Pair*>(partial + kDim);
      }
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= segments) break;
        const SoftmaxMerge merge(top, tops_and_weights[i].first);
        weight = merge(weight, tops_and_weights[i].second);
        TANDEM_UNROLL
        for (int j = 0; j < 4; ++j) sums.at[j] = merge(sums.at[j], own_sums[i].at[j]);
      }
    }
    TANDEM_UNROLL
    for (float& sum : sums.at) sum *= 1 / weight;
    return sums;
  }

  const ItemQueries& q_;
  const AttentionParams& p_;
  const int head_;  // Among those of all items.
};

}  // namespace tandem::cuda
