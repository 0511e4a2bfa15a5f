#include "kernels/cpu/attention.h"

#include <algorithm>

#include "kernels/cpu/kv_layout.h"

#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

constexpr int kBlockKeys = 256;
// A tile of sums is up to kTileQueries queries times kTileVectors vectors.
constexpr int kTileQueries = 6;
constexpr int kTileVectors = kLanes == 8 ? 2 : 4;
constexpr int kTileKeys = kTileVectors * kLanes;
static_assert(kWindowAlignment % kTileKeys == 0 && kTileKeys % kPartialSums == 0);
// A range with no more rows than this has too few tiles for all threads, so its blocks are tasks.
constexpr int kFewRows = 4;

// Queries that share a sequence and a key head. Query i is head i % group of row i / group.
struct QueryTile {
  const RowRange* range;
  int kv_head;
  int first_query;
  int queries;
  int first_block;
  int end_block;
  size_t partials;  // Offset in the scratch of a tile whose blocks are separate tasks.
};

struct Task {
  int tile;
  int block;  // kAllBlocks, or the one to compute.
};
constexpr int kAllBlocks = -1;

// The keys of one block that any query of a tile sees.
struct Keys {
  const QueryTile* tile = nullptr;
  int begin = 0;
  int end = 0;
};

// A partial softmax is value_dim weighted sums, the largest score and the sum of the weights. The
// weights of a query that sees no key of the block sum to 0.
template <class Element>
class Attention {
 public:
  explicit Attention(const AttentionArgs& args)
      : args_(args),
        layout_(args.shape),
        group_(args.shape.heads / args.shape.kv_heads),
        partial_size_(layout_.value_dim + 2) {}

  void Run(ThreadPool& pool) {
    for (const RowRange& range : args_.ranges) Plan(range);
    if (args_.scratch.size() < scratch_used_) args_.scratch.resize(scratch_used_);
    pool.Run(tasks_.size(), [&](int index) HWY_ATTR {
      const auto [tile, block] = tasks_[index];
      if (block == kAllBlocks) return Finish(tiles_[tile], /*computed=*/false);
      Block(tiles_[tile], block, StoredPartials(tiles_[tile], block));
    });
    pool.RunGrouped(split_.size(), 8,
                    [&](int index) HWY_ATTR { Finish(tiles_[split_[index]], /*computed=*/true); });
  }

 private:
  static constexpr bool kCodes = std::is_same_v<Element, std::byte>;

  // In an FP8 cache: the key's scale, and kPageTokens further on its value's.
  const float* Scales(const QueryTile& tile, int key) const {
    return reinterpret_cast<const float*>(Page(tile, key) + layout_.scales_offset()) +
           key % kPageTokens;
  }

  int Row(const QueryTile& tile, int query) const { return (tile.first_query + query) / group_; }
  int EndKey(const QueryTile& tile, int query) const {
    return tile.range->first_position +
           (args_.shape.sees_ahead ? tile.range->rows : Row(tile, query) + 1);
  }
  int FirstKey(const QueryTile& tile, int query) const {
    return args_.shape.FirstKey(tile.range->first_position, EndKey(tile, query) - 1);
  }
  int HeadIndex(const QueryTile& tile, int query) const {
    return tile.kv_head * group_ + (tile.first_query + query) % group_;
  }
  float* Head(Tensor tensor, const QueryTile& tile, int query) const {
    return tensor.row(tile.range->first_row + Row(tile, query)) +
           HeadIndex(tile, query) * args_.shape.head_dim;
  }
  const Element* Page(const QueryTile& tile, int key) const {
    return layout_.template Keys<Element>(args_.cache, tile.range->pages[key / kPageTokens],
                                          tile.kv_head);
  }
  Keys KeysOf(const QueryTile& tile, int block) const {
    return {&tile, std::max(block * kBlockKeys, FirstKey(tile, 0)),
            std::min((block + 1) * kBlockKeys, EndKey(tile, tile.queries - 1))};
  }
  // Those that the same thread is likely to score next.
  Keys KeysAfter(const QueryTile& tile, int block) const {
    if (block + 1 < tile.end_block) return KeysOf(tile, block + 1);
    const QueryTile* next = &tile + 1;
    return &tile == &tiles_.back() ? Keys() : KeysOf(*next, next->first_block);
  }
  float* StoredPartials(const QueryTile& tile, int block) const {
    return &args_
                .scratch[tile.partials + (block - tile.first_block) * tile.queries * partial_size_];
  }

  void Plan(const RowRange& range) {
    const int queries = range.rows * group_;
    for (int kv_head = 0; kv_head < args_.shape.kv_heads; ++kv_head) {
      for (int first = 0; first < queries; first += kTileQueries) {
        const int index = tiles_.size();
        QueryTile& tile =
            tiles_.emplace_back(&range, kv_head, first, std::min(kTileQueries, queries - first));
        tile.first_block = FirstKey(tile, 0) / kBlockKeys;
        tile.end_block = hwy::DivCeil(EndKey(tile, tile.queries - 1), kBlockKeys);
        if (range.rows > kFewRows || tile.end_block - tile.first_block == 1) {
          tasks_.push_back({index, kAllBlocks});
          continue;
        }
        split_.push_back(index);
        tile.partials = scratch_used_;
        for (int block = tile.first_block; block < tile.end_block; ++block) {
          tasks_.push_back({index, block});
          scratch_used_ += tile.queries * partial_size_;
        }
      }
    }
  }

  // Merges the tile's blocks, computing each first unless its own task has, and writes the output.
  void Finish(const QueryTile& tile, bool computed) const {
    thread_local std::vector<float> buffer;
    buffer.assign(2 * kTileQueries * partial_size_, 0);
    float* totals = buffer.data();
    for (int block = tile.first_block; block < tile.end_block; ++block) {
      float* parts = computed ? StoredPartials(tile, block) : totals + kTileQueries * partial_size_;
      if (!computed) Block(tile, block, parts);
      for (int query = 0; query < tile.queries; ++query) {
        Merge(parts + query * partial_size_, totals + query * partial_size_);
      }
    }
    for (int query = 0; query < tile.queries; ++query) {
      const float* total = totals + query * partial_size_;
      float weight = total[layout_.value_dim + 1];
      if (const float* sinks = args_.sinks.data) {
        weight += portable::ExpFloat(sinks[HeadIndex(tile, query)] - total[layout_.value_dim]);
      }
      const Vector scale = Splat(1 / weight);
      float* out = Head(args_.out, tile, query);
      for (int i = 0; i < args_.shape.head_dim; i += kLanes) {
        StoreUpTo(hn::Mul(Widen(total + i), scale), out + i, args_.shape.head_dim - i);
      }
    }
  }

  void Merge(const float* part, float* total) const {
    const int dim = layout_.value_dim;
    if (part[dim + 1] == 0) return;
    if (total[dim + 1] == 0) {
      std::copy_n(part, partial_size_, total);
      return;
    }
    const float max = std::max(total[dim], part[dim]);
    const Vector old_scale = Exp(Splat(total[dim] - max));
    const Vector new_scale = Exp(Splat(part[dim] - max));
    for (int i = 0; i < dim; i += kLanes) {
      const Vector kept = hn::Mul(Widen(total + i), old_scale);
      hn::StoreU(hn::MulAdd(Widen(part + i), new_scale, kept), kFloats, total + i);
    }
    total[dim] = max;
    total[dim + 1] =
        total[dim + 1] * hn::GetLane(old_scale) + part[dim + 1] * hn::GetLane(new_scale);
  }

  template <int kQueries = kTileQueries>
  void Block(const QueryTile& tile, int block, float* partials) const {
    if constexpr (kQueries > 1) {
      if (tile.queries < kQueries) return Block<kQueries - 1>(tile, block, partials);
    }
    const int base = block * kBlockKeys;
    const Keys keys = KeysOf(tile, block);
    const int aligned = keys.begin / kTileKeys * kTileKeys;
    HWY_ALIGN float weights[kQueries * kBlockKeys];  // [kQueries, kBlockKeys]
    const float* queries[kQueries];
    for (int q = 0; q < kQueries; ++q) queries[q] = Head(args_.qkv, tile, q);
    for (int key = aligned; key < keys.end; key += kTileKeys) {
      Score<kQueries>(tile, queries, key, keys.end, weights + (key - base));
    }
    for (int query = 0; query < kQueries; ++query) {
      Soften(weights + query * kBlockKeys, aligned - base, keys.end - base,
             FirstKey(tile, query) - base, EndKey(tile, query) - base,
             partials + query * partial_size_ + layout_.value_dim);
    }
    for (int key = keys.begin; kCodes && key < keys.end; ++key) {
      const float value_scale = Scales(tile, key)[kPageTokens];
      for (int q = 0; q < kQueries; ++q) weights[q * kBlockKeys + key - base] *= value_scale;
    }
    const Keys next = tile.range->rows <= kFewRows ? KeysAfter(tile, block) : Keys();
    int dim = 0;
    for (; dim + kTileKeys <= layout_.value_dim; dim += kTileKeys) {
      Weigh<kQueries, kTileVectors>(keys, next, weights + (keys.begin - base), dim, partials);
    }
    for (; dim < layout_.value_dim; dim += kLanes) {
      Weigh<kQueries, 1>(keys, next, weights + (keys.begin - base), dim, partials);
    }
  }

  // Scores kTileKeys keys from `first_key` on. Those from `end` on get arbitrary scores.
  template <int kQueries>
  HWY_NOINLINE void Score(const QueryTile& tile, const float* const (&queries)[kQueries],
                          int first_key, int end, float* scores) const {
    const Element* keys[kTileVectors];
    const Element* next_keys[kTileVectors];
    Vector sums[kQueries][kTileVectors];
    TANDEM_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      const int key = first_key + v * kLanes;
      keys[v] = Page(tile, std::min(key, end - 1)) + key % kPageTokens;
      next_keys[v] = Page(tile, std::min(key + kTileKeys, end - 1));
      TANDEM_UNROLL
      for (int q = 0; q < kQueries; ++q) sums[q][v] = hn::Zero(kFloats);
    }

    // Decoding reads each page once, from memory, and the hardware cannot guess the next one.
    const bool prefetch = tile.range->rows <= kFewRows;
    const int key_elements = layout_.key_elements;
    for (int i = 0, dim = 0; i < key_elements; i += kPageTokens, ++dim) {
      if (prefetch && i * sizeof(Element) % 64 == 0) {
        TANDEM_UNROLL
        for (int v = 0; v < kTileVectors; v += kPageTokens / kLanes) {
          __builtin_prefetch(next_keys[v] + i, 0, 2);
          __builtin_prefetch(keys[v] + key_elements + i, 0, 2);
        }
      }
      Vector loaded[kTileVectors];
      TANDEM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) loaded[v] = Widen(keys[v] + i);
      TANDEM_UNROLL
      for (int q = 0; q < kQueries; ++q) AddScaled(queries[q][dim], loaded, sums[q]);
    }
    if constexpr (kCodes) {
      TANDEM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const int key = std::min(first_key + v * kLanes, (end - 1) / kLanes * kLanes);
        const Vector key_scales = Widen(Scales(tile, key));
        TANDEM_UNROLL
        for (int q = 0; q < kQueries; ++q) sums[q][v] = hn::Mul(sums[q][v], key_scales);
      }
    }
    const Vector scale = Splat(1 / std::sqrt(static_cast<float>(args_.shape.head_dim)));
    TANDEM_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      TANDEM_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        hn::Store(hn::Mul(sums[q][v], scale), kFloats, scores + q * kBlockKeys + v * kLanes);
      }
    }
  }

  // Turns scores [begin, end) into weights, exactly 0 outside [first_seen, end_seen), and writes
  // the largest score and the weights' sum. A key's lane follows from its position alone.
  static HWY_NOINLINE void Soften(float* scores, int begin, int end, int first_seen, int end_seen,
                                  float* max_and_sum) {
    end = hwy::RoundUpTo(end, kPartialSums);
    Vector maxima = Splat(kMinusInfinity);
    for (int key = begin; key < end; key += kLanes) {
      Vector x = hn::Load(kFloats, scores + key);
      if (key < first_seen || key + kLanes > end_seen) {
        const Vector place = hn::Iota(kFloats, key);
        const auto seen = hn::And(hn::Ge(place, Splat(first_seen)), hn::Lt(place, Splat(end_seen)));
        x = hn::IfThenElse(seen, x, Splat(kMinusInfinity));
        hn::Store(x, kFloats, scores + key);
      }
      maxima = hn::Max(maxima, x);
    }
    const float max = std::max(hn::ReduceMax(kFloats, maxima), hwy::LowestValue<float>());
    max_and_sum[0] = max;
    max_and_sum[1] = SumAcrossLanes(begin, end, [&](int key, Vector sums) HWY_ATTR {
      const Vector weight = Exp(hn::Sub(hn::Load(kFloats, scores + key), Splat(max)));
      hn::Store(weight, kFloats, scores + key);
      return hn::Add(sums, weight);
    });
  }

  // Sums kVectors vectors of the values of `keys`, from dimension `dim` on. Score has fetched them,
  // so memory would stand idle: it fetches as much of the `next` keys, page for page.
  template <int kQueries, int kVectors>
  HWY_NOINLINE void Weigh(Keys keys, Keys next, const float* weights, int dim,
                          float* partials) const {
    Vector sums[kQueries][kVectors];
    TANDEM_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      TANDEM_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[q][v] = hn::Zero(kFloats);
    }
    const int stride = layout_.value_dim;
    for (int key = keys.begin; key < keys.end; next.begin += kPageTokens) {
      const Element* values =
          Page(*keys.tile, key) + layout_.key_elements + key % kPageTokens * stride + dim;
      const Element* ahead =
          next.begin < next.end ? Page(*next.tile, next.begin) + dim * kPageTokens : nullptr;
      const int page_end = std::min(keys.end, (key / kPageTokens + 1) * kPageTokens);
      for (; key < page_end; ++key, ++weights, values += stride) {
        if (ahead != nullptr) {
          TANDEM_UNROLL
          for (size_t i = 0; i < kVectors * kLanes; i += 64 / sizeof(Element)) {
            __builtin_prefetch(ahead + i, 0, 2);
          }
          ahead += kVectors * kLanes;
        }
        Vector loaded[kVectors];
        TANDEM_UNROLL
        for (int v = 0; v < kVectors; ++v) loaded[v] = Widen(values + v * kLanes);
        TANDEM_UNROLL
        for (int q = 0; q < kQueries; ++q) AddScaled(weights[q * kBlockKeys], loaded, sums[q]);
      }
    }
    TANDEM_UNROLL
    for (int q = 0; q < kQueries; ++q) {
      TANDEM_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        hn::StoreU(sums[q][v], kFloats, partials + q * partial_size_ + dim + v * kLanes);
      }
    }
  }

  template <int kVectors>
  static HWY_INLINE void AddScaled(float scale, const Vector (&x)[kVectors],
                                   Vector (&sums)[kVectors]) {
    TANDEM_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[v] = hn::MulAdd(Splat(scale), x[v], sums[v]);
  }

  const AttentionArgs& args_;
  const KvLayout layout_;
  const int group_;  // Query heads for each key head.
  const int partial_size_;
  std::vector<QueryTile> tiles_;
  std::vector<Task> tasks_;
  std::vector<int> split_;  // The tiles whose blocks are separate tasks.
  size_t scratch_used_ = 0;
};

}  // namespace

void AttendForTarget(const AttentionArgs& args, ThreadPool& pool) {
  if (args.shape.fp8_cache) return Attention<std::byte>(args).Run(pool);
  if (args.precision == Precision::kFloat32) return Attention<float>(args).Run(pool);
  Attention<hwy::bfloat16_t>(args).Run(pool);
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(AttendForTarget);

void Attend(const AttentionArgs& args, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(AttendForTarget)(args, pool);
}

}  // namespace tandem::cpu
#endif
