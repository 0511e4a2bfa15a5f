// Attention for long ranges on wgmma, with the portable kernel's bits.
//
// One warp group fetches tiles, and two have 64 queries each. Those two take turns at the tensor
// cores: a group starts the scores of one tile and the sums of the tile before, and then computes
// its softmax while the other group's products run.

#include "kernels/cuda/attention/item_queries.h"
#include "kernels/cuda/attention/key_tiles.h"
#include "kernels/cuda/hopper/calls.h"
#include "kernels/cuda/hopper/warp_group.cuh"

namespace tandem::cuda::hopper {
namespace {

using cute::SM90::GMMA::Major;

constexpr int kAttendingGroups = kMaxAttentionWarps / kGroupWarps;
constexpr int kAttentionThreads = (1 + kAttendingGroups) * kGroupThreads;
constexpr int kKeyStages = 6;
// For each thread. All together are a multiprocessor's 64 Ki.
constexpr int kFetchingRegisters = 40;
constexpr int kAttendingRegisters = 232;

template <int kDim>
class WarpGroupAttention {
 public:
  static constexpr int kSharedBytes = kKeyStages * PlaneBytes(kDim) + sizeof(Ring<kKeyStages>);

  TANDEM_DEVICE static void Run(const AttentionParams& p) {
    ring().Start(kGroupThreads, kMaxAttentionWarps);
    if (WarpGroup() == 0) {
      cutlass::arch::warpgroup_reg_dealloc<kFetchingRegisters>();
      Fetch(OwnQueries(p));
    } else {
      cutlass::arch::warpgroup_reg_alloc<kAttendingRegisters>();
      Attend(p);
    }
  }

 private:
  static constexpr int kKeys = TileKeys(kDim);
  static constexpr int kSegmentTiles = kSegmentKeys / kKeys;
  using Tile = SharedTile<kKeys, kDim>;
  using Queries = Words[kDim / 16];
  using Scores = Floats[kKeys / 8];
  using Weights = Words[kKeys / 16];

  TANDEM_DEVICE static ItemQueries OwnQueries(const AttentionParams& p) {
    return {p, BlockX() / p.shape.kv_heads, BlockX() % p.shape.kv_heads};
  }
  TANDEM_DEVICE static std::byte* Stage(unsigned turn) {
    return Shared<std::byte>() + turn % kKeyStages * PlaneBytes(kDim);
  }
  TANDEM_DEVICE static Ring<kKeyStages>& ring() {
    std::byte* after_stages = Shared<std::byte>() + kKeyStages * PlaneBytes(kDim);
    return *reinterpret_cast<Ring<kKeyStages>*>(after_stages);
  }
  TANDEM_DEVICE static int own_query() {
    return (Warp() - kGroupWarps) * kWarpQueries + Lane() / 4;
  }

  TANDEM_DEVICE static void Fetch(const ItemQueries& q) {
    const KeyTiles<kDim> tiles(q.p, q.range, q.keys.end, q.kv_head, /*first_value_dim=*/0);
    const int first_tile = q.keys.begin / kKeys;
    AwaitEarlierKernels();
    TANDEM_KEEP_LOOP
    for (int turn = 0; (first_tile + turn) * kKeys < q.keys.end; ++turn) {
      ring().AwaitFree(turn);
      tiles.FetchPlane(first_tile + turn, /*plane=*/0, Stage(turn));
      ring().FillWithCopies(turn);
    }
    CommitCopies();
    WaitForCopies<0>();  // The copies and their arrivals need the thread to be there.
  }

  // The groups' turns at the tensor cores, on hardware barriers 1 and 2.
  TANDEM_DEVICE static void AwaitOwnTurn(int group) {
    asm volatile("bar.sync %0, %1;" ::"r"(group), "n"(2 * kGroupThreads) : "memory");
  }
  TANDEM_DEVICE static void EndOwnTurn(int group) {
    asm volatile("bar.arrive %0, %1;" ::"r"(3 - group), "n"(2 * kGroupThreads) : "memory");
  }

  TANDEM_DEVICE static void LoadQueries(const ItemQueries& q, Queries& queries) {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int query = Min(own_query() + 8 * i, q.item.queries - 1);
      const float* head = q.Values(query);
      TANDEM_UNROLL
      for (int j = 0; j < kDim / 8; ++j) {
        const int dim = ColumnOfValue(2 * j);
        const Pair pair =
            dim < q.p.shape.head_dim ? *reinterpret_cast<const Pair*>(head + dim) : Pair{};
        queries[j / 2].at[j % 2 * 2 + i] = PackBFloat16(pair.first, pair.second);
      }
    }
  }

  TANDEM_DEVICE static void StartScores(const Queries& queries, int turn, Scores& scores) {
    using Instruction = cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_RS<Major::K, Major::K>;
    const uint64_t keys = DescribeTile(Stage(turn));
    Pin(scores);
    cute::warpgroup_arrive();
    TANDEM_UNROLL
    for (int step = 0; step < kDim / 16; ++step) {
      StartProduct<Instruction>(queries[step], Further(keys, Tile::Offset(0, 16 * step)), step > 0,
                                scores);
    }
    cute::warpgroup_commit_batch();
  }

  TANDEM_DEVICE static void StartSums(Weights& weights, int turn, bool adds,
                                      Floats (&sums)[kDim / 8]) {
    using Instruction =
        std::conditional_t<kDim == 64,
                           cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_RS<Major::K, Major::MN>,
                           cute::SM90::GMMA::MMA_64x128x16_F32BF16BF16_RS<Major::K, Major::MN>>;
    const uint64_t values = DescribeTile(Stage(turn) + Tile::kBytes, Tile::Offset(0, 64));
    Pin(weights);
    Pin(sums);
    cute::warpgroup_arrive();
    TANDEM_UNROLL
    for (int step = 0; step < kKeys / 16; ++step) {
      StartProduct<Instruction>(weights[step], Further(values, Tile::Offset(16 * step, 0)),
                                adds || step > 0, sums);
    }
    cute::warpgroup_commit_batch();
  }

  TANDEM_DEVICE static void Attend(const AttentionParams& p) {
    const ItemQueries q = OwnQueries(p);
    const ItemQueries::CommonKeys common = q.common_keys();
    const int first_tile = q.keys.begin / kKeys;
    const int turns = DivideUp(q.keys.end, kKeys) - first_tile;
    const int group = WarpGroup();
    if (group == 2) EndOwnTurn(group);
    AwaitEarlierKernels();
    Queries queries;
    LoadQueries(q, queries);
    Softmax<kDim> total;
    q.StartFromSinks(own_query(), total);

    Softmax<kDim> segment;
    Scores scores = {};
    Weights weights;
    float shrink[2];
    const auto weigh = [&](int turn, Normalizer& normalizer) {
      const int first_key = (first_tile + turn) * kKeys;
      Pin(scores);
      if (!common.Hold(first_key, kKeys)) q.Mask(own_query(), first_key, scores);
      normalizer.Weigh(scores, p.scale, shrink);
      Pin(scores);
    };
    const auto await_tiles = [&](int turn) {
      if (turn < turns) ring().AwaitFull(turn);
      ShowWritesToProducts();
    };
    await_tiles(0);
    StartScores(queries, 0, scores);
    cute::warpgroup_wait<0>();
    weigh(0, segment);
    await_tiles(1);
    PackWeights(scores, 0, weights);

    bool has_sums = false;  // Whether the segment has had a tile before the one in `weights`.
    TANDEM_KEEP_LOOP
    for (int turn = 1; turn < turns; ++turn) {
      AwaitOwnTurn(group);
      StartScores(queries, turn, scores);
      StartSums(weights, turn - 1, has_sums, segment.sums);
      EndOwnTurn(group);

      has_sums = (first_tile + turn) % kSegmentTiles != 0;
      Normalizer next = has_sums ? segment : Normalizer();
      cute::warpgroup_wait<1>();
      weigh(turn, next);
      // Its loop also keeps the compiler from waiting for the sums before the softmax.
      await_tiles(turn + 1);
      cute::warpgroup_wait<0>();
      Pin(segment.sums);
      Pin(weights);
      ring().Free(turn - 1);
      PackWeights(scores, 0, weights);
      if (has_sums) {
        segment.Shrink(shrink);
      } else {
        total.Merge(segment);
      }
      static_cast<Normalizer&>(segment) = next;
    }
    if (group == 1) AwaitOwnTurn(group);  // No barrier is left half met.
    StartSums(weights, turns - 1, has_sums, segment.sums);
    cute::warpgroup_wait<0>();
    Pin(segment.sums);
    total.Merge(segment);
    q.Store(own_query(), /*first_dim=*/0, total);
  }
};

template <int kDim>
TANDEM_KERNEL(kAttentionThreads)
WarpGroupAttentionKernel(TANDEM_IN_PLACE AttentionParams p) {
  LetLaterKernelsStart();
  WarpGroupAttention<kDim>::Run(p);
}

template <int kDim>
const char* LaunchFor(const AttentionParams& p, CallPlace place) {
  const LaunchShape shape = {.x = p.item_count * p.shape.kv_heads,
                             .threads = kAttentionThreads,
                             .shared_bytes = WarpGroupAttention<kDim>::kSharedBytes};
  return LaunchOwnKernel(WarpGroupAttentionKernel<kDim>, shape, p, place);
}

}  // namespace

const char* Attend(const void* params, CallPlace place) {
  const auto& p = *static_cast<const AttentionParams*>(params);
  return p.layout.dim == 64 ? LaunchFor<64>(p, place) : LaunchFor<128>(p, place);
}

}  // namespace tandem::cuda::hopper
