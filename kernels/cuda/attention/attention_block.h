#pragma once

// Flash attention over the paged cache, for prefill and decode alike.

#include "kernels/cuda/attention/key_tiles.h"
#include "kernels/cuda/attention/softmax.h"

namespace tandem::cuda {

// One item, one key head and one share of the value dimensions. `Products` multiplies the tiles,
// with Products::kWarps warps together; every choice of it gives the same bits.
template <int kDim, class Products>
class AttentionBlock {
 public:
  TANDEM_DEVICE explicit AttentionBlock(const AttentionParams& p)
      : p_(p),
        item_(p.items[BlockX()]),
        range_(p.pass.ranges[item_.range]),
        keys_(p.shape, item_, range_.first_position, range_.rows),
        tiles_(p, range_, keys_.end, kv_head(), first_value_dim()) {}

  TANDEM_DEVICE void Run() const {
    int tile = keys_.begin / kTileKeys;
    int end = DivideUp(keys_.end, kTileKeys);
    if (p_.partials != nullptr) {
      const int first = (keys_.first_segment() + BlockZ()) * kSegmentTiles;
      tile = Max(tile, first);
      end = Min(end, first + kSegmentTiles);
      if (tile >= end) return;
    }
    tiles_.Fetch(tile);
    if (has_queries()) LoadQueries();
    Running total;
    if (p_.sinks != nullptr && has_all_keys()) {
      TANDEM_UNROLL
      for (int i = 0; i < 2; ++i) {
        total.top[i] = SinkOfQuery(Query(i));
        total.weight[i] = 1;
      }
    }
    while (tile < end) {
      Running segment;
      do {
        TakeTile(tile, /*last=*/tile + 1 == end, segment);
        ++tile;
      } while (tile < end && tile % kSegmentTiles != 0);
      if (has_queries()) total.Merge(segment);
    }
    if (has_all_keys()) return Store(total);
    StorePartial(total);
    int* arrivals = p_.arrivals + BlockX() * p_.shape.kv_heads + kv_head();
    if (LastToArrive(arrivals, keys_.segments() * kShares)) MergePartials();
  }

 private:
  static constexpr int kTileKeys = KeyTiles<kDim>::kTileKeys;
  static constexpr int kValueDims = KeyTiles<kDim>::kValueDims;
  static constexpr int kShares = kDim / kValueDims;
  static constexpr int kSegmentTiles = kSegmentKeys / kTileKeys;
  using Running = Softmax<kValueDims>;
  using QueryTile = SharedTile<kWarpQueries, kDim>;
  using Scores = Floats[kTileKeys / 8];

  TANDEM_DEVICE static int kv_head() { return BlockY() / kShares; }
  TANDEM_DEVICE static int first_value_dim() { return BlockY() % kShares * kValueDims; }
  // Of this lane's two, counted within the item.
  TANDEM_DEVICE static int Query(int i) { return Warp() * kWarpQueries + Lane() / 4 + 8 * i; }
  // The other warps only fetch.
  TANDEM_DEVICE bool has_queries() const {
    return Warp() / Products::kWarps * Products::kWarps * kWarpQueries < item_.queries;
  }

  // Or else it has one segment, and leaves a partial result.
  TANDEM_DEVICE bool has_all_keys() const {
    return p_.partials == nullptr || keys_.segments() == 1;
  }

  TANDEM_DEVICE int group() const { return p_.shape.heads / p_.shape.kv_heads; }
  // Where a query of the item lies in `qkv`, and its result in `out`.
  TANDEM_DEVICE int RowOfQuery(int query) const {
    return range_.first_row + (item_.first_query + query) / group();
  }
  TANDEM_DEVICE int HeadOfQuery(int query) const {
    return kv_head() * group() + (item_.first_query + query) % group();
  }
  TANDEM_DEVICE int ColumnOfQuery(int query) const {
    return HeadOfQuery(query) * p_.shape.head_dim;
  }
  // A sink is a first key whose value is 0. This is its score, in bits.
  TANDEM_DEVICE float SinkOfQuery(int query) const {
    return p_.sinks[HeadOfQuery(Min(query, item_.queries - 1))] * kLog2OfE;
  }
  // The last key that it sees.
  TANDEM_DEVICE int PositionOfQuery(int query) const {
    if (p_.shape.sees_ahead) return keys_.end - 1;
    return range_.first_position + (item_.first_query + query) / group();
  }

  TANDEM_DEVICE QueryTile Queries(int plane) const {
    return {Shared<std::byte>() + KeyTileBytes(p_.layout, p_.stages) +
            (Warp() * p_.layout.planes + plane) * QueryTile::kBytes};
  }

  TANDEM_DEVICE void LoadQueries() const {
    TANDEM_KEEP_LOOP
    for (int i = 0; i < 2; ++i) {
      const int dims = Query(i) < item_.queries ? p_.shape.head_dim : 0;
      const int query = Min(Query(i), item_.queries - 1);
      const float* head = RowOf(p_.qkv, RowOfQuery(query)) + ColumnOfQuery(query);
      float values[kDim / 4];
      TANDEM_UNROLL
      for (int j = 0; j < kDim / 4; ++j) {
        const int dim = Running::ColumnOf(j);
        values[j] = dim < dims ? head[dim] : 0;
      }
      for (int plane = 0; plane < p_.layout.planes; ++plane) {
        TANDEM_UNROLL
        for (int j = 0; j < kDim / 8; ++j) {
          Queries(plane).At(Query(i) % kWarpQueries, 8 * j)->at[Lane() % 4] =
              PackPlane(values[2 * j], values[2 * j + 1], plane);
        }
      }
    }
  }

  TANDEM_DEVICE void TakeTile(int tile, bool last, Running& segment) const {
    WaitForCopies<0>();
    Products::Publish();
    SyncBlock();  // This tile has come, and all have left the last one's stage.
    if (p_.stages == 2 && !last) tiles_.Fetch(tile + 1);
    if (p_.layout.fp8) {
      tiles_.Widen(tile);
      Products::Publish();
      SyncBlock();
    }
    if (has_queries()) Absorb(tile, segment);
    if (p_.stages == 1 && !last) {
      SyncBlock();  // All have left the only stage.
      tiles_.Fetch(tile + 1);
    }
  }

  TANDEM_DEVICE void Absorb(int tile, Running& softmax) const {
    Scores scores = {};
    const int terms = Products::kSplitsOperands ? 2 * p_.layout.planes - 1 : 1;
    TANDEM_KEEP_LOOP
    for (int term = terms - 1; term >= 0; --term) {
      Products::Score(Queries(LeftPlane(term)), tiles_.Keys(tile, RightPlane(term)), scores);
    }
    ScaleAndMask(tile * kTileKeys, scores);
    softmax.Weigh(scores);
    TANDEM_KEEP_LOOP
    for (int term = terms - 1; term >= 0; --term) {
      // Two result tiles side by side are laid out as one left operand is.
      Words weights[kTileKeys / 16];
      TANDEM_UNROLL
      for (int i = 0; i < kTileKeys / 4; ++i) {
        const float* pair = scores[i / 2].at + i % 2 * 2;
        weights[i / 4].at[i % 4] = PackPlane(pair[0], pair[1], LeftPlane(term));
      }
      Products::AddValues(weights, tiles_.Values(tile, RightPlane(term)), softmax.sums);
    }
  }

  TANDEM_DEVICE void ScaleAndMask(int first_key, Scores& scores) const {
    const float scale = kLog2OfE / sqrtf(static_cast<float>(p_.shape.head_dim));
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      TANDEM_UNROLL
      for (int j = 0; j < kTileKeys / 4; ++j) Running::At(scores, i, j) *= scale;
      const int position = PositionOfQuery(Query(i));
      // Unless a window slides, all queries of an item start at the same key.
      const int window = p_.shape.slides() ? p_.shape.window : position + 1 - keys_.begin;
      const int oldest = position - first_key;  // The first key's age.
      if (oldest >= kTileKeys - 1 && oldest < window) continue;
      TANDEM_UNROLL
      for (int j = 0; j < kTileKeys / 4; ++j) {
        const int age = oldest - Running::ColumnOf(j);
        if (age < 0 || age >= window) Running::At(scores, i, j) = -INFINITY;
      }
    }
  }

  // Calls use(dimension, sum) for this lane's sums of its query i.
  template <class Use>
  TANDEM_DEVICE void ForEachSum(Running& total, int i, Use use) const {
    TANDEM_UNROLL
    for (int j = 0; j < kValueDims / 4; ++j) {
      use(first_value_dim() + Running::ColumnOf(j), Running::At(total.sums, i, j));
    }
  }

  TANDEM_DEVICE void Store(Running& total) const {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (Query(i) >= item_.queries) continue;
      const int row = RowOfQuery(Query(i));
      const int column = ColumnOfQuery(Query(i));
      const float scale = 1 / total.weight[i];
      ForEachSum(total, i, [&](int dim, float sum) {
        if (dim < p_.shape.head_dim) Put(sum * scale, p_.out, row, column + dim);
      });
    }
  }

  TANDEM_DEVICE float* Partial(int query, int segment) const {
    const size_t head = static_cast<size_t>(BlockX()) * p_.shape.kv_heads + kv_head();
    return p_.partials +
           ((head * p_.queries + query) * p_.segments + segment) * p_.partial_floats();
  }

  TANDEM_DEVICE void StorePartial(Running& total) const {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (Query(i) >= item_.queries) continue;
      float* to = Partial(Query(i), BlockZ());
      ForEachSum(total, i, [&](int dim, float sum) { to[dim] = sum; });
      if (Lane() % 4 != 0 || first_value_dim() != 0) continue;
      *reinterpret_cast<Floats*>(to + kDim) = {{total.top[i], total.weight[i]}};
    }
  }

  // A thread for each four dimensions of each query.
  TANDEM_DEVICE void MergePartials() const {
    for (int at = ThreadIndex(); at < item_.queries * (kDim / 4); at += BlockThreads()) {
      const int query = at / (kDim / 4);
      const int first_dim = at % (kDim / 4) * 4;
      const Floats merged = MergeFour(query, first_dim);
      TANDEM_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (first_dim + i >= p_.shape.head_dim) continue;
        Put(merged.at[i], p_.out, RowOfQuery(query), ColumnOfQuery(query) + first_dim + i);
      }
    }
  }

  TANDEM_DEVICE Floats MergeFour(int query, int first_dim) const {
    constexpr int kBatch = 8;  // Segments that are loaded before any is used.
    const int segments = keys_.segments();
    float top = p_.sinks != nullptr ? SinkOfQuery(query) : kNoTopScore;
    float weight = p_.sinks != nullptr ? 1 : 0;
    Floats sums = {};
    for (int first = 0; first < segments; first += kBatch) {
      Floats own_sums[kBatch];
      Floats tops_and_weights[kBatch];
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float* partial = Partial(query, Min(first + i, segments - 1));
        own_sums[i] = *reinterpret_cast<const Floats*>(partial + first_dim);
        tops_and_weights[i] = *reinterpret_cast<const Floats*>(partial + kDim);
      }
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= segments) break;
        const SoftmaxMerge merge(top, tops_and_weights[i].at[0]);
        weight = merge(weight, tops_and_weights[i].at[1]);
        TANDEM_UNROLL
        for (int j = 0; j < 4; ++j) sums.at[j] = merge(sums.at[j], own_sums[i].at[j]);
      }
    }
    TANDEM_UNROLL
    for (float& sum : sums.at) sum *= 1 / weight;
    return sums;
  }

  const AttentionParams& p_;
  const AttentionItem item_;
  const DeviceRange range_;
  const KeySpan keys_;
  const KeyTiles<kDim> tiles_;
};

// The left operand of Mma that holds 16 dimensions of a warp's queries.
template <int kDim>
TANDEM_DEVICE Words LoadQueryOperand(SharedTile<kWarpQueries, kDim> queries, int first_dim) {
  return LoadMatrices(queries.At(Lane() % 16, Lane() / 16 * 8, 0, first_dim));
}

}  // namespace tandem::cuda
