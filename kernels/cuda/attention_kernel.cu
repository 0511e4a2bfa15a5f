// Flash attention over the paged cache, for prefill and decode alike.

#include "kernels/cuda/attention_kernel.h"

#include "kernels/cuda/device.h"

// For Blackwell, nvcc would unroll the loops over terms, and then spill registers.
#ifdef __CUDA_ARCH__
#define TANDEM_KEEP_LOOP _Pragma("unroll 1")
#else
#define TANDEM_KEEP_LOOP
#endif

namespace tandem::cuda {
namespace {

// The largest score among no keys. It is finite, so that merging nothing changes no bit.
constexpr float kNoScore = -1e30F;
constexpr int kSegmentTiles = kSegmentKeys / kTileKeys;

// The factors that bring two partial softmaxes to the larger of their top scores.
struct Merge {
  TANDEM_DEVICE Merge(float& top, float other_top) {
    const float larger = fmaxf(top, other_top);
    own = Exp2(top - larger);
    other = Exp2(other_top - larger);
    top = larger;
  }
  TANDEM_DEVICE float operator()(float a, float b) const { return a * own + b * other; }

  float own;
  float other;
};

// Of the two queries that a lane shares with three others. Scores are in bits.
template <int kValueDims>
struct Softmax {
  float top[2] = {kNoScore, kNoScore};
  float weight[2] = {};
  Floats sums[kValueDims / 8] = {};  // Result tiles of Mma.
};

TANDEM_DEVICE float* PartialOf(const AttentionParams& p, int kv_head, int query, int segment) {
  const size_t index =
      (static_cast<size_t>(BlockX()) * p.shape.kv_heads + kv_head) * p.queries + query;
  return p.partials + (index * p.segments + segment) * p.partial_floats();
}

// Where a query of the block's item lies in `tensor`.
TANDEM_DEVICE float* HeadOf(const AttentionParams& p, const Tensor& tensor, int first_row,
                            int kv_head, int query) {
  const int group = p.shape.heads / p.shape.kv_heads;
  return RowOf(tensor, first_row + query / group) +
         (kv_head * group + query % group) * p.shape.head_dim;
}

// One item, one key head and one share of the value dimensions.
template <int kDim, int kStages>
class AttentionBlock {
 public:
  static constexpr int kValueDims = Min(kDim, kMaxValueDims);
  static constexpr int kShares = kDim / kValueDims;

  TANDEM_DEVICE explicit AttentionBlock(const AttentionParams& p)
      : p_(p),
        item_(p.items[BlockX()]),
        range_(p.pass.ranges[item_.range]),
        keys_(p.shape, item_, range_.first_position, range_.rows) {}

  TANDEM_DEVICE void Run() const {
    int tile = keys_.begin / kTileKeys;
    int end = DivideUp(keys_.end, kTileKeys);
    if (p_.partials != nullptr) {
      const int first = (keys_.first_segment() + BlockZ()) * kSegmentTiles;
      tile = Max(tile, first);
      end = Min(end, first + kSegmentTiles);
      if (tile >= end) return;
    }
    Fetch(tile);
    LoadQueries();
    Softmax<kValueDims> total;
    while (tile < end) {
      Softmax<kValueDims> segment;
      do {
        WaitForCopies<0>();
        SyncBlock();  // This tile has come, and all have left the last one's stage.
        if (kStages == 2 && tile + 1 < end) Fetch(tile + 1);
        if (Warp() * kWarpQueries < item_.queries) Absorb(tile, segment);
        if (kStages == 1 && tile + 1 < end) {
          SyncBlock();  // All have left the only stage.
          Fetch(tile + 1);
        }
        ++tile;
      } while (tile < end && tile % kSegmentTiles != 0);
      MergeInto(segment, total);
    }
    Store(total);
  }

 private:
  static constexpr int kKeyRow = kDim + kRowPadding;
  static constexpr int kValueRow = kValueDims + kRowPadding;
  static constexpr int kPlaneValues = kTileKeys * (kKeyRow + kValueRow);

  TANDEM_DEVICE static int kv_head() { return BlockY() / kShares; }
  TANDEM_DEVICE static int first_value_dim() { return BlockY() % kShares * kValueDims; }
  // Of this lane's two, counted within the item.
  TANDEM_DEVICE static int Query(int i) { return Warp() * kWarpQueries + Lane() / 4 + 8 * i; }

  // Shared memory is [kStages, planes, keys and then values], then [warps, planes, queries].
  TANDEM_DEVICE uint16_t* Keys(int tile, int plane) const {
    const int stage = tile & (kStages - 1);
    return Shared<uint16_t>() + (stage * p_.layout.planes + plane) * kPlaneValues;
  }
  TANDEM_DEVICE uint16_t* Values(int tile, int plane) const {
    return Keys(tile, plane) + kTileKeys * kKeyRow;
  }
  TANDEM_DEVICE uint16_t* Queries(int plane) const {
    return Shared<uint16_t>() + kStages * p_.layout.planes * kPlaneValues +
           (Warp() * p_.layout.planes + plane) * kWarpQueries * kKeyRow;
  }

  template <int kColumns>
  TANDEM_DEVICE static void FetchPage(const uint16_t* from, int tokens, uint16_t* to) {
    constexpr unsigned kPieces = kColumns / 8;
    for (unsigned at = ThreadIndex(); at < kPageTokens * kPieces; at += BlockThreads()) {
      const int token = at / kPieces;
      const int column = at % kPieces * 8;
      CopyAsync(to + token * (kColumns + kRowPadding) + column, from + token * kDim + column,
                token < tokens);
    }
  }

  // What lies beyond the last key may be anything, so it comes as zeros.
  TANDEM_DEVICE void Fetch(int tile) const {
    for (int first = 0; first < kTileKeys; first += kPageTokens) {
      const int position = tile * kTileKeys + first;
      const auto* page = reinterpret_cast<const uint16_t*>(
          p_.pass.Page(p_.cache, range_, Min(position, keys_.end - 1)));
      const int tokens = keys_.end - position;
      for (int plane = 0; plane < p_.layout.planes; ++plane) {
        FetchPage<kDim>(page + p_.layout.Offset(kv_head(), 0, plane, 0), tokens,
                        Keys(tile, plane) + first * kKeyRow);
        FetchPage<kValueDims>(page + p_.layout.Offset(kv_head(), 1, plane, 0) + first_value_dim(),
                              tokens, Values(tile, plane) + first * kValueRow);
      }
    }
    CommitCopies();
  }

  TANDEM_DEVICE void LoadQueries() const {
    for (int i = 0; i < 2; ++i) {
      const int dims = Query(i) < item_.queries ? p_.shape.head_dim : 0;
      const float* head = HeadOf(p_, p_.qkv, range_.first_row, kv_head(),
                                 item_.first_query + Min(Query(i), item_.queries - 1));
      float values[kDim / 4];
      TANDEM_UNROLL
      for (int j = 0; j < kDim / 4; ++j) {
        const int dim = j / 2 * 8 + Lane() % 4 * 2 + j % 2;
        values[j] = dim < dims ? head[dim] : 0;
      }
      for (int plane = 0; plane < p_.layout.planes; ++plane) {
        auto* to = reinterpret_cast<uint32_t*>(Queries(plane) + Query(i) % kWarpQueries * kKeyRow);
        TANDEM_UNROLL
        for (int j = 0; j < kDim / 8; ++j) {
          to[4 * j + Lane() % 4] = PackPlane(values[2 * j], values[2 * j + 1], plane);
        }
      }
    }
  }

  TANDEM_DEVICE void Absorb(int tile, Softmax<kValueDims>& softmax) const {
    Floats scores[kTileKeys / 8] = {};
    const int terms = 2 * p_.layout.planes - 1;
    TANDEM_KEEP_LOOP
    for (int term = terms - 1; term >= 0; --term) Score(tile, term, scores);
    Weigh(tile, scores, softmax);
    TANDEM_KEEP_LOOP
    for (int term = terms - 1; term >= 0; --term) AddValues(tile, term, scores, softmax);
  }

  TANDEM_DEVICE void Score(int tile, int term, Floats (&scores)[kTileKeys / 8]) const {
    const uint16_t* query = Queries(LeftPlane(term)) + Lane() % 16 * kKeyRow + Lane() / 16 * 8;
    const uint16_t* key = Keys(tile, RightPlane(term)) + (Lane() / 16 * 8 + Lane() % 8) * kKeyRow +
                          Lane() / 8 % 2 * 8;
    TANDEM_UNROLL
    for (int dim = 0; dim < kDim; dim += 16) {
      const Words queries = LoadMatrices(query + dim);
      TANDEM_UNROLL
      for (int j = 0; j < kTileKeys / 8; j += 2) {
        const Words keys = LoadMatrices(key + j * 8 * kKeyRow + dim);
        Mma(scores[j], queries, keys.at[0], keys.at[1]);
        Mma(scores[j + 1], queries, keys.at[2], keys.at[3]);
      }
    }
  }

  // Turns scores into weights. A tile that a query cannot see leaves its softmax as it was.
  TANDEM_DEVICE void Weigh(int tile, Floats (&scores)[kTileKeys / 8],
                           Softmax<kValueDims>& softmax) const {
    const int group = p_.shape.heads / p_.shape.kv_heads;
    const float scale = kLog2OfE / sqrtf(static_cast<float>(p_.shape.head_dim));
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int position = p_.shape.sees_ahead
                               ? keys_.end - 1
                               : range_.first_position + (item_.first_query + Query(i)) / group;
      float top = softmax.top[i];
      TANDEM_UNROLL
      for (int j = 0; j < kTileKeys / 4; ++j) {
        const int age = position - (tile * kTileKeys + j / 2 * 8 + Lane() % 4 * 2 + j % 2);
        const bool seen = age >= 0 && (p_.shape.window == 0 || age < p_.shape.window);
        float& score = scores[j / 2].at[2 * i + j % 2];
        score = seen ? score * scale : -INFINITY;
        top = fmaxf(top, score);
      }
      top = WarpReduce<4>(top, Larger());
      const float shrink = Exp2(softmax.top[i] - top);
      softmax.top[i] = top;
      softmax.weight[i] *= shrink;
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 4; ++j) softmax.sums[j / 2].at[2 * i + j % 2] *= shrink;
      TANDEM_UNROLL
      for (int j = 0; j < kTileKeys / 4; ++j) {
        float& score = scores[j / 2].at[2 * i + j % 2];
        score = Exp2(score - top);
        softmax.weight[i] += score;
      }
    }
  }

  // Two result tiles side by side are laid out as one left operand is.
  TANDEM_DEVICE void AddValues(int tile, int term, const Floats (&weights)[kTileKeys / 8],
                               Softmax<kValueDims>& softmax) const {
    const uint16_t* value =
        Values(tile, RightPlane(term)) + Lane() % 16 * kValueRow + Lane() / 16 * 8;
    TANDEM_UNROLL
    for (int key = 0; key < kTileKeys; key += 16) {
      Words left;
      TANDEM_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Floats& from = weights[key / 8 + i / 2];
        left.at[i] = PackPlane(from.at[i % 2 * 2], from.at[i % 2 * 2 + 1], LeftPlane(term));
      }
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 8; j += 2) {
        const Words values = LoadMatricesTransposed(value + key * kValueRow + j * 8);
        Mma(softmax.sums[j], left, values.at[0], values.at[1]);
        Mma(softmax.sums[j + 1], left, values.at[2], values.at[3]);
      }
    }
  }

  // Merging into nothing gives the segment itself.
  TANDEM_DEVICE static void MergeInto(const Softmax<kValueDims>& segment,
                                      Softmax<kValueDims>& total) {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const Merge merge(total.top[i], segment.top[i]);
      total.weight[i] = merge(total.weight[i], WarpReduce<4>(segment.weight[i], Plus()));
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 4; ++j) {
        float& sum = total.sums[j / 2].at[2 * i + j % 2];
        sum = merge(sum, segment.sums[j / 2].at[2 * i + j % 2]);
      }
    }
  }

  TANDEM_DEVICE void Store(const Softmax<kValueDims>& total) const {
    const bool partial = p_.partials != nullptr;
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (Query(i) >= item_.queries) continue;
      float* to =
          partial ? PartialOf(p_, kv_head(), Query(i), BlockZ())
                  : HeadOf(p_, p_.out, range_.first_row, kv_head(), item_.first_query + Query(i));
      const float scale = partial ? 1 : 1 / total.weight[i];
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 4; ++j) {
        const int dim = first_value_dim() + j / 2 * 8 + Lane() % 4 * 2 + j % 2;
        if (dim < p_.shape.head_dim) to[dim] = total.sums[j / 2].at[2 * i + j % 2] * scale;
      }
      if (partial && Lane() % 4 == 0 && first_value_dim() == 0) {
        to[kDim] = total.top[i];
        to[kDim + 1] = total.weight[i];
      }
    }
  }

  const AttentionParams& p_;
  const AttentionItem item_;
  const DeviceRange range_;
  const KeySpan keys_;
};

template <int kDim, int kStages>
TANDEM_KERNEL(kMaxAttentionWarps* kWarpLanes)
AttendKernel(AttentionParams p) {
  AttentionBlock<kDim, kStages>(p).Run();
}

// A block for each query, and a thread for each dimension.
TANDEM_KERNEL(kMaxHeadDim) MergeKernel(AttentionParams p) {
  constexpr int kBatch = 8;
  const AttentionItem item = p.items[BlockX()];
  if (BlockZ() >= item.queries || ThreadIndex() >= p.shape.head_dim) return;
  const DeviceRange range = p.pass.ranges[item.range];
  const int segments = KeySpan(p.shape, item, range.first_position, range.rows).segments();
  const float* partials = PartialOf(p, BlockY(), BlockZ(), 0);
  float top = kNoScore;
  float weight = 0;
  float sum = 0;
  for (int first = 0; first < segments; first += kBatch) {
    Floats loaded[kBatch];
    TANDEM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const float* partial = partials + Min(first + i, segments - 1) * p.partial_floats();
      loaded[i] = {{partial[p.layout.dim], partial[p.layout.dim + 1], partial[ThreadIndex()]}};
    }
    TANDEM_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= segments) break;
      const Merge merge(top, loaded[i].at[0]);
      weight = merge(weight, loaded[i].at[1]);
      sum = merge(sum, loaded[i].at[2]);
    }
  }
  HeadOf(p, p.out, range.first_row, BlockY(), item.first_query + BlockZ())[ThreadIndex()] =
      sum * (1 / weight);
}

template <int kDim>
void LaunchFor(Context& context, const AttentionParams& p) {
  if constexpr (kDim < kMaxHeadDim) {
    if (p.layout.dim > kDim) return LaunchFor<2 * kDim>(context, p);
  }
  const int warps = DivideUp(p.queries, kWarpQueries);
  // Narrower heads have room for two stages on every card.
  constexpr int kFewestStages = kDim == kMaxHeadDim ? 1 : 2;
  Launch(context, p.stages == 2 ? AttendKernel<kDim, 2> : AttendKernel<kDim, kFewestStages>,
         {.x = p.item_count,
          .y = p.shape.kv_heads * AttentionBlock<kDim, 2>::kShares,
          .z = p.segments,
          .threads = warps * kWarpLanes,
          .shared_bytes = AttentionSharedBytes(p.layout, p.stages, warps)},
         p);
}

}  // namespace

void LaunchAttention(Context& context, const AttentionParams& params) {
  LaunchFor<32>(context, params);
  if (params.partials == nullptr) return;
  Launch(context, MergeKernel,
         {params.item_count, params.shape.kv_heads, params.queries, params.layout.dim}, params);
}

}  // namespace tandem::cuda
