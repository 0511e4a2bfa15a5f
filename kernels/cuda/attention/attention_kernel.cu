// The portable attention kernel: flash attention over the paged cache, for prefill and decode.

#include "kernels/cuda/attention/attention_kernel.h"

#include "kernels/cuda/attention/key_tiles.h"
#include "kernels/cuda/attention/partials.h"

namespace tandem::cuda {
namespace {

// One item, one key head and one share of the value dimensions.
//
// In a long range each warp has 16 queries. A short range's item has no more than those, so a team
// of warps takes them: each scores every key, and sums its own part of the value dimensions.
template <int kDim, bool kShort>
class AttentionBlock {
 public:
  TANDEM_DEVICE explicit AttentionBlock(const AttentionParams& p)
      : p_(p),
        q_(p, item_index(), BlockX() % (p.shape.kv_heads * kShares) / kShares),
        tiles_(p, q_.range, q_.keys.end, q_.kv_head, block_dim()) {}

  TANDEM_DEVICE void Run() const {
    int tile = q_.keys.begin / kTileKeys;
    int end = DivideUp(q_.keys.end, kTileKeys);
    if (splits_keys()) {
      const int first = (q_.keys.first_segment() + BlockY()) * kSegmentTiles;
      tile = Max(tile, first);
      end = Min(end, first + kSegmentTiles);
    }
    if (kShort && p_.prefetches) tiles_.Prefetch(tile, end);
    AwaitEarlierKernels();
    if (tile >= end) return;
    tiles_.Fetch(tile);
    if (has_queries()) LoadQueries();

    const bool has_all_keys = !splits_keys() || q_.keys.segments() == 1;
    const ItemQueries::CommonKeys common = q_.common_keys();
    Running total;
    if (has_all_keys) q_.StartFromSinks(own_query(), total);
    while (tile < end) {
      Running segment;
      do {
        const bool masks = !common.Hold(tile * kTileKeys, kTileKeys);
        TakeTile(tile, /*last=*/tile + 1 == end, masks, segment);
        ++tile;
      } while (tile < end && tile % kSegmentTiles != 0);
      if (has_queries()) total.Merge(segment);
    }

    const int first_dim = block_dim() + warp_dim();
    if (has_all_keys) return q_.Store(own_query(), first_dim, total);
    const Partials<kDim> partials(q_, item_index());
    partials.Store(own_query(), first_dim, BlockY(), total);
    if (LastToArrive(partials.arrivals(), q_.keys.segments() * kShares)) partials.Merge();
  }

 private:
  static constexpr int kTileKeys = KeyTiles<kDim>::kTileKeys;
  static constexpr int kShares = kDim / ValueDims(kDim);
  static constexpr int kSegmentTiles = kSegmentKeys / kTileKeys;
  static constexpr int kTeamWarps = kShort ? Min(kFetchWarps, ValueDims(kDim) / 16) : 1;
  static constexpr int kWarpDims = ValueDims(kDim) / kTeamWarps;
  using Running = Softmax<kWarpDims>;
  using QueryTile = SharedTile<kWarpQueries, kDim>;
  using Scores = Floats[kTileKeys / 8];

  TANDEM_DEVICE int item_index() const { return BlockX() / (p_.shape.kv_heads * kShares); }
  TANDEM_DEVICE static int team() { return Warp() / kTeamWarps; }
  // The block's first value dimension, and the warp's within the block's.
  TANDEM_DEVICE static int block_dim() { return BlockX() % kShares * ValueDims(kDim); }
  TANDEM_DEVICE static int warp_dim() { return Warp() % kTeamWarps * kWarpDims; }
  TANDEM_DEVICE static int own_query() { return team() * kWarpQueries + Lane() / 4; }
  // The other warps only fetch.
  TANDEM_DEVICE bool has_queries() const { return team() * kWarpQueries < q_.item.queries; }
  TANDEM_DEVICE bool splits_keys() const { return kShort && p_.partials != nullptr; }

  TANDEM_DEVICE QueryTile Queries(int plane) const {
    return {Shared<std::byte>() + KeyTileBytes(p_.layout, p_.stages) +
            (team() * p_.layout.planes + plane) * QueryTile::kBytes};
  }

  // Two threads of a team for each query, or more if the team has them.
  TANDEM_DEVICE void LoadQueries() const {
    constexpr int kQueryThreads = kTeamWarps * kWarpLanes / kWarpQueries;
    constexpr int kPieces = kDim / 8 / kQueryThreads;  // Of eight values, for each thread.
    constexpr int kBatch = Min(kPieces, 8);
    const int row = ThreadIndex() / kQueryThreads % kWarpQueries;
    const int query = team() * kWarpQueries + row;
    const int dims = query < q_.item.queries ? p_.shape.head_dim : 0;
    const float* head = q_.Values(Min(query, q_.item.queries - 1));
    TANDEM_KEEP_LOOP
    for (int piece = 0; piece < kPieces; piece += kBatch) {
      const auto first_dim = [&](int i) {
        return 8 * ((piece + i) * kQueryThreads + ThreadIndex() % kQueryThreads);
      };
      float values[kBatch][8];
      TANDEM_UNROLL
      for (int i = 0; i < 8 * kBatch; ++i) {
        const int dim = first_dim(i / 8) + i % 8;
        values[i / 8][i % 8] = dim < dims ? head[dim] : 0;
      }
      for (int plane = 0; plane < p_.layout.planes; ++plane) {
        TANDEM_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          *Queries(plane).At(row, first_dim(i)) =
              PackEight(plane, [&](int j) { return values[i][j]; });
        }
      }
    }
  }

  TANDEM_DEVICE void TakeTile(int tile, bool last, bool masks, Running& segment) const {
    WaitForCopies<0>();
    SyncBlock();  // This tile has come, and all have left the last one's stage.
    if (p_.stages == 2 && !last) tiles_.Fetch(tile + 1);
    if (p_.layout.fp8) {
      tiles_.Widen(tile);
      SyncBlock();
    }
    if (has_queries()) Absorb(tile, masks, segment);
    if (p_.stages == 1 && !last) {
      SyncBlock();  // All have left the only stage.
      tiles_.Fetch(tile + 1);
    }
  }

  TANDEM_DEVICE void Absorb(int tile, bool masks, Running& softmax) const {
    Scores scores = {};
    const int terms = 2 * p_.layout.planes - 1;
    TANDEM_KEEP_LOOP
    for (int term = terms - 1; term >= 0; --term) {
      Score(Queries(LeftPlane(term)), tiles_.Keys(tile, RightPlane(term)), scores);
    }
    if (masks) q_.Mask(own_query(), tile * kTileKeys, scores);
    float shrink[2];
    softmax.Weigh(scores, p_.scale, shrink);
    softmax.Shrink(shrink);
    TANDEM_KEEP_LOOP
    for (int term = terms - 1; term >= 0; --term) {
      Words weights[kTileKeys / 16];
      PackWeights(scores, LeftPlane(term), weights);
      AddValues(weights, tiles_.Values(tile, RightPlane(term)), softmax.sums);
    }
  }

  TANDEM_DEVICE static void Score(QueryTile query_tile, KeyTiles<kDim>::KeyTile key_tile,
                                  Scores& scores) {
    const int own_key = Lane() / 16 * 8 + Lane() % 8;
    TANDEM_UNROLL
    for (int dim = 0; dim < kDim; dim += 16) {
      const Words queries = LoadMatrices(query_tile.At(Lane() % 16, Lane() / 16 * 8, 0, dim));
      TANDEM_UNROLL
      for (int j = 0; j < kTileKeys / 8; j += 2) {
        const Words keys = LoadMatrices(key_tile.At(own_key, Lane() / 8 % 2 * 8, 8 * j, dim));
        Mma(scores[j], queries, keys.at[0], keys.at[1]);
        Mma(scores[j + 1], queries, keys.at[2], keys.at[3]);
      }
    }
  }

  TANDEM_DEVICE static void AddValues(const Words* weights, KeyTiles<kDim>::ValueTile tile,
                                      Floats* sums) {
    const int own_dim = warp_dim() + Lane() / 16 * 8;
    TANDEM_UNROLL
    for (int key = 0; key < kTileKeys; key += 16) {
      TANDEM_UNROLL
      for (int j = 0; j < kWarpDims / 8; j += 2) {
        const Words values = LoadMatricesTransposed(tile.At(Lane() % 16, own_dim, key, 8 * j));
        Mma(sums[j], weights[key / 16], values.at[0], values.at[1]);
        Mma(sums[j + 1], weights[key / 16], values.at[2], values.at[3]);
      }
    }
  }

  const AttentionParams& p_;
  const ItemQueries q_;
  const KeyTiles<kDim> tiles_;
};

template <int kDim>
TANDEM_KERNEL(kMaxAttentionWarps* kWarpLanes)
LongRangeKernel(TANDEM_IN_PLACE AttentionParams p) {
  LetLaterKernelsStart();
  AttentionBlock<kDim, false>(p).Run();
}

// Several blocks to a multiprocessor keep the memory busy while one starts or ends. Blackwell's
// code would spill in the registers of three.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
constexpr int kShortRangeBlocks = 2;
#else
[[maybe_unused]] constexpr int kShortRangeBlocks = 3;
#endif

template <int kDim>
TANDEM_SHARING_KERNEL(kFetchThreads, kShortRangeBlocks)
ShortRangeKernel(TANDEM_IN_PLACE AttentionParams p) {
  LetLaterKernelsStart();
  AttentionBlock<kDim, true>(p).Run();
}

template <int kDim>
const void* AddressFor(bool short_ranges) {
  return KernelAddress(short_ranges ? ShortRangeKernel<kDim> : LongRangeKernel<kDim>);
}

}  // namespace

const void* AttentionKernelAddress(int dim, bool short_ranges) {
  switch (dim) {
    case 32:
      return AddressFor<32>(short_ranges);
    case 64:
      return AddressFor<64>(short_ranges);
    case 128:
      return AddressFor<128>(short_ranges);
    case 256:
      return AddressFor<256>(short_ranges);
    default:
      return AddressFor<kMaxHeadDim>(short_ranges);
  }
}

}  // namespace tandem::cuda
