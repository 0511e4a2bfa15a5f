// Absorbed latent attention on tensor cores. The heads of one row are the rows of each product.

#include "kernels/cuda/latent_kernels.h"

namespace tandem::cuda {
namespace {

constexpr int kBlockHeads = 16;
constexpr int kTileKeys = 32;
constexpr int kMaxWarps = 8;
// The slices of an entry are dealt out to the warps, both for the scores and for the sums.
constexpr int kWarpSlices = DivideUp(kMaxEntryWidth, kSlice* kMaxWarps);
// Runs of keys are dealt out to strands, whose partial softmaxes are merged in order, so it makes
// no difference whether one block computes a row's strands or many do.
constexpr int kRunKeys = 128;
constexpr int kStrands = 16;
constexpr int kWeightRow = kTileKeys + 8;
constexpr int kMergeThreads = 128;
// Finite, so that merging nothing changes no bit.
constexpr float kNoScore = -1e30F;

struct AttendParams {
  LatentAttendArgs args;
  PassView pass;
  int planes;
  int first_row;
  // If not null, each strand has its own block, and leaves its sums, top score and weight here:
  // [rows, heads, strands, values + 2].
  float* partials;
  int strands;

  TANDEM_DEVICE int Keys(int row) const {
    return args.listed.count + args.selection.Count(args.cache.Visible(pass.PositionOf(row)));
  }
  TANDEM_DEVICE float* Partial(int head, int strand) const {
    return partials +
           ((BlockX() * args.out.count + head) * strands + strand) * (args.out.width + 2);
  }
};

// One head's softmax over the strands so far. Scores are in bits.
class Total {
 public:
  TANDEM_DEVICE Total(const Tensor& sinks, int head)
      : top_(sinks.data != nullptr ? sinks.data[Min(head, sinks.columns - 1)] * kLog2OfE
                                   : kNoScore),
        weight_(sinks.data != nullptr ? 1 : 0) {}

  // Takes a strand in. Its sums must then be merged.
  TANDEM_DEVICE void Add(float top, float weight) {
    const float larger = fmaxf(top_, top);
    old_scale_ = Exp2(top_ - larger);
    new_scale_ = Exp2(top - larger);
    top_ = larger;
    weight_ = Merge(weight_, weight);
  }
  TANDEM_DEVICE float Merge(float total, float sum) const {
    return total * old_scale_ + sum * new_scale_;
  }
  TANDEM_DEVICE float scale() const { return 1 / weight_; }

 private:
  float top_;
  float weight_;
  float old_scale_ = 0;
  float new_scale_ = 0;
};

// The start of shared memory. Two tiles of entries follow: the stages of bfloat16 entries, or the
// planes of float32 ones.
struct alignas(16) TileMemory {
  uint16_t weights[2][kBlockHeads][kWeightRow];      // By plane.
  float scores[kMaxWarps][kBlockHeads][kWeightRow];  // Each warp's slices' part.
  float top[kBlockHeads];
  float weight[kBlockHeads];
  float shrink[kBlockHeads];
  bool present[2][kTileKeys];  // By stage.
};

// Result tiles of Mma: a lane has two neighbouring values of heads lane / 4 and lane / 4 + 8.
struct Sums {
  TANDEM_DEVICE float& operator()(int which_head, int index) {
    return tiles[index / 2].at[2 * which_head + index % 2];
  }
  Floats tiles[2 * kWarpSlices] = {};
};

class EntryBlock {
 public:
  TANDEM_DEVICE explicit EntryBlock(const AttendParams& p)
      : p_(p),
        memory_(*Shared<TileMemory>()),
        row_(p.first_row + BlockX()),
        keys_(p.Keys(row_)),
        heads_(Min(kBlockHeads, p.args.out.count - BlockY() * kBlockHeads)),
        row_values_(SharedRowValues(p.args.cache.width)),
        pages_(PageTableOf(p.pass, row_)) {}

  TANDEM_DEVICE void Run() {
    const bool split = p_.partials != nullptr;
    if (BlockZ() * kRunKeys >= keys_) return;
    LoadQueries();
    Total totals[2] = {{p_.args.sinks, Head(0)}, {p_.args.sinks, Head(1)}};
    Sums merged;
    for (int strand = BlockZ(); strand < kStrands && strand * kRunKeys < keys_; ++strand) {
      Sums sums;
      Strand(strand, sums);
      TANDEM_UNROLL
      for (int i = 0; i < 2; ++i) {
        if (OwnHead(i) >= heads_) continue;
        if (split) {
          StorePartial(i, sums, p_.Partial(Head(i), strand));
          continue;
        }
        totals[i].Add(memory_.top[OwnHead(i)], memory_.weight[OwnHead(i)]);
        TANDEM_UNROLL
        for (int j = 0; j < 4 * kWarpSlices; ++j) {
          merged(i, j) = totals[i].Merge(merged(i, j), sums(i, j));
        }
      }
      if (split) return;
    }
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (OwnHead(i) >= heads_) continue;
      const Heads& out = p_.args.out;
      const float scale = totals[i].scale();
      ForEachSum(i, merged, [&](int dim, float sum) {
        Put(sum * scale, out.tensor, row_, out.FirstColumn(Head(i)) + dim);
      });
    }
  }

 private:
  TANDEM_DEVICE static int OwnHead(int i) { return Lane() / 4 + 8 * i; }
  TANDEM_DEVICE static int Head(int i) { return BlockY() * kBlockHeads + OwnHead(i); }
  TANDEM_DEVICE static int FirstDim(int slice) { return (slice * BlockWarps() + Warp()) * kSlice; }

  TANDEM_DEVICE uint16_t* Entry(int stage_or_plane, int key) const {
    return reinterpret_cast<uint16_t*>(&memory_ + 1) +
           (stage_or_plane * kTileKeys + key) * row_values_;
  }

  TANDEM_DEVICE float Query(int i, int dim) const {
    const Heads& queries = p_.args.queries;
    if (OwnHead(i) >= heads_ || dim >= p_.args.cache.width) return 0;
    return dim < queries.width ? queries.at(row_, Head(i))[dim]
                               : p_.args.query_ends.at(row_, Head(i))[dim - queries.width];
  }

  TANDEM_DEVICE void LoadQueries() {
    TANDEM_UNROLL
    for (int i = 0; i < 4 * kWarpSlices; ++i) {
      const int dim = FirstDim(i / 4) + i / 2 % 2 * 8 + Lane() % 4 * 2;
      const float first = Query(i % 2, dim);
      const float second = Query(i % 2, dim + 1);
      queries_[0][i / 4].at[i % 4] = PackPlane(first, second, 0);
      queries_[1][i / 4].at[i % 4] = PackPlane(first, second, 1);
    }
  }

  TANDEM_DEVICE void Strand(int strand, Sums& sums) const {
    const int start = strand * kRunKeys;
    SyncBlock();  // All have left the last strand's tiles.
    Fetch(start, 0);
    for (int key = start, stage = 0; key < keys_; stage ^= p_.planes == 1 ? 1 : 0) {
      const bool first = key == start;
      key += kTileKeys;
      if (key % kRunKeys == 0) key += (kStrands - 1) * kRunKeys;
      WaitForCopies<0>();
      SyncBlock();
      if (p_.planes == 1 && key < keys_) Fetch(key, stage ^ 1);
      Score(stage);
      SyncBlock();
      Soften(stage, first);
      SyncBlock();
      Weigh(stage, sums);
      if (p_.planes == 2 && key < keys_) {
        SyncBlock();
        Fetch(key, 0);
      }
    }
  }

  // This thread's part of an entry of codes. Those past its width may be anything.
  TANDEM_DEVICE void WidenEntry(const std::byte* codes, int part, uint16_t* to) const {
    const EntryCache& cache = p_.args.cache;
    const float scale = *reinterpret_cast<const float*>(codes + cache.scale_offset());
    for (int dim = 8 * part; dim < row_values_ - 8; dim += 8 * BlockWarps()) {
      Words words = {};
      if (dim < cache.width) words = WidenEight(codes + dim, scale);
      *reinterpret_cast<Words*>(to + dim) = words;
      for (int past = Max(dim, cache.width); past < dim + 8; ++past) to[past] = 0;
    }
  }

  // Each key is copied by as many threads as there are warps. An absent one comes as zeros.
  TANDEM_DEVICE void Fetch(int first_key, int stage) const {
    const int key = ThreadIndex() / BlockWarps();
    const int part = ThreadIndex() % BlockWarps();
    const void* entry = nullptr;
    if (first_key + key < keys_ && p_.args.cache.fp8) {
      if (part == 0) memory_.present[stage][key] = true;
      WidenEntry(p_.args.Key<std::byte>(row_, pages_, first_key + key), part, Entry(stage, key));
      return CommitCopies();
    }
    if (first_key + key < keys_ && p_.planes == 2) {
      entry = p_.args.Key<float>(row_, pages_, first_key + key);
    } else if (first_key + key < keys_) {
      entry = p_.args.Key<uint16_t>(row_, pages_, first_key + key);
    }
    if (part == 0) memory_.present[stage][key] = entry != nullptr;
    const int width = entry != nullptr ? p_.args.cache.width : 0;
    const bool direct = p_.planes == 1 && reinterpret_cast<uintptr_t>(entry) % sizeof(Words) == 0;
    for (int dim = 8 * part; dim < row_values_ - 8; dim += 8 * BlockWarps()) {
      if (direct && dim + 8 <= width) {
        CopyAsync(Entry(stage, key) + dim, static_cast<const uint16_t*>(entry) + dim, true);
        continue;
      }
      float values[8];
      TANDEM_UNROLL
      for (int i = 0; i < 8; ++i) values[i] = EntryValue(entry, p_.planes, width, dim + i);
      for (int plane = 0; plane < p_.planes; ++plane) {
        Words words;
        TANDEM_UNROLL
        for (int i = 0; i < 4; ++i)
          words.at[i] = PackPlane(values[2 * i], values[2 * i + 1], plane);
        *reinterpret_cast<Words*>(Entry(stage + plane, key) + dim) = words;
      }
    }
    CommitCopies();
  }

  TANDEM_DEVICE void Score(int stage) const {
    Floats scores[kTileKeys / 8] = {};
    TANDEM_UNROLL
    for (int term = 2; term >= 0; --term) {
      if (term > 0 && p_.planes == 1) continue;
      const uint16_t* from =
          Entry(stage + RightPlane(term), Lane() / 16 * 8 + Lane() % 8) + Lane() / 8 % 2 * 8;
      TANDEM_UNROLL
      for (int slice = 0; slice < kWarpSlices; ++slice) {
        if (FirstDim(slice) >= p_.args.cache.width) continue;
        TANDEM_UNROLL
        for (int j = 0; j < kTileKeys / 8; j += 2) {
          const Words keys = LoadMatrices(from + 8 * j * row_values_ + FirstDim(slice));
          Mma(scores[j], queries_[LeftPlane(term)][slice], keys.at[0], keys.at[1]);
          Mma(scores[j + 1], queries_[LeftPlane(term)][slice], keys.at[2], keys.at[3]);
        }
      }
    }
    TANDEM_UNROLL
    for (int j = 0; j < kTileKeys / 2; ++j) {
      memory_.scores[Warp()][OwnHead(j / 2 % 2)][j / 4 * 8 + Lane() % 4 * 2 + j % 2] =
          scores[j / 4].at[j % 4];
    }
  }

  // Four lanes add up a head's scores and turn them into weights. A head past the last has a query
  // of zeros, and what it gives is not stored.
  TANDEM_DEVICE void Soften(int stage, bool first) const {
    constexpr int kLaneKeys = kTileKeys / 4;
    for (int head = ThreadIndex() / 4; head < kBlockHeads; head += BlockThreads() / 4) {
      const int first_key = Lane() % 4 * kLaneKeys;
      const float old_top = first ? kNoScore : memory_.top[head];
      const float old_weight = first ? 0 : memory_.weight[head];
      float scores[kLaneKeys] = {};
      for (int warp = 0; warp < BlockWarps(); ++warp) {
        TANDEM_UNROLL
        for (int i = 0; i < kLaneKeys; ++i) scores[i] += memory_.scores[warp][head][first_key + i];
      }
      float top = old_top;
      TANDEM_UNROLL
      for (int i = 0; i < kLaneKeys; ++i) {
        const bool present = memory_.present[stage][first_key + i];
        scores[i] = present ? scores[i] * (p_.args.scale * kLog2OfE) : -INFINITY;
        top = fmaxf(top, scores[i]);
      }
      top = WarpReduce<4>(top, Larger());
      float weight = 0;
      TANDEM_UNROLL
      for (float& score : scores) weight += score = Exp2(score - top);
      for (int plane = 0; plane < p_.planes; ++plane) {
        Words words;
        TANDEM_UNROLL
        for (int i = 0; i < 4; ++i)
          words.at[i] = PackPlane(scores[2 * i], scores[2 * i + 1], plane);
        *reinterpret_cast<Words*>(&memory_.weights[plane][head][first_key]) = words;
      }
      weight = WarpReduce<4>(weight, Plus());
      SyncWarp();  // All four have read the old values.
      if (Lane() % 4 != 0) continue;
      const float shrink = Exp2(old_top - top);
      memory_.shrink[head] = shrink;
      memory_.top[head] = top;
      memory_.weight[head] = old_weight * shrink + weight;
    }
  }

  TANDEM_DEVICE void Weigh(int stage, Sums& sums) const {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const float shrink = memory_.shrink[OwnHead(i)];
      TANDEM_UNROLL
      for (int j = 0; j < 4 * kWarpSlices; ++j) sums(i, j) *= shrink;
    }
    for (int term = 2 * p_.planes - 2; term >= 0; --term) {
      for (int key = 0; key < kTileKeys; key += 16) {
        const Words weights =
            LoadMatrices(&memory_.weights[LeftPlane(term)][Lane() % 16][key + Lane() / 16 * 8]);
        const uint16_t* from = Entry(stage + RightPlane(term), key + Lane() % 16) + Lane() / 16 * 8;
        TANDEM_UNROLL
        for (int slice = 0; slice < kWarpSlices; ++slice) {
          if (FirstDim(slice) >= p_.args.out.width) continue;
          const Words values = LoadMatricesTransposed(from + FirstDim(slice));
          Mma(sums.tiles[2 * slice], weights, values.at[0], values.at[1]);
          Mma(sums.tiles[2 * slice + 1], weights, values.at[2], values.at[3]);
        }
      }
    }
  }

  template <class Use>
  TANDEM_DEVICE void ForEachSum(int i, Sums& sums, Use use) const {
    TANDEM_UNROLL
    for (int j = 0; j < 4 * kWarpSlices; ++j) {
      const int dim = FirstDim(j / 4) + j / 2 % 2 * 8 + Lane() % 4 * 2 + j % 2;
      if (dim < p_.args.out.width) use(dim, sums(i, j));
    }
  }

  TANDEM_DEVICE void StorePartial(int i, Sums& sums, float* to) const {
    ForEachSum(i, sums, [&](int dim, float sum) { to[dim] = sum; });
    if (Warp() != 0 || Lane() % 4 != 0) return;
    to[p_.args.out.width] = memory_.top[OwnHead(i)];
    to[p_.args.out.width + 1] = memory_.weight[OwnHead(i)];
  }

  const AttendParams& p_;
  TileMemory& memory_;
  const int row_;
  const int keys_;
  const int heads_;
  const int row_values_;
  const int32_t* const pages_;
  Words queries_[2][kWarpSlices];  // By plane: left operands for this warp's slices.
};

// A block for each row, group of heads and, if they are split, strand.
TANDEM_KERNEL(kMaxWarps* kWarpLanes) AttendToEntriesKernel(AttendParams p) {
  FollowEarlierKernels();
  EntryBlock(p).Run();
}

// A block for each row and head, and a thread for each value.
TANDEM_KERNEL(kMergeThreads) MergeStrandsKernel(AttendParams p) {
  FollowEarlierKernels();
  const int row = p.first_row + BlockX();
  const int values = p.args.out.width;
  const int dim = BlockZ() * BlockThreads() + ThreadIndex();
  if (dim >= values) return;
  const int strands = Min(kStrands, DivideUp(p.Keys(row), kRunKeys));
  Total total(p.args.sinks, BlockY());
  float sum = 0;
  for (int strand = 0; strand < strands; ++strand) {
    const float* partial = p.Partial(BlockY(), strand);
    total.Add(partial[values], partial[values + 1]);
    sum = total.Merge(sum, partial[dim]);
  }
  Put(sum * total.scale(), p.args.out.tensor, row, p.args.out.FirstColumn(BlockY()) + dim);
}

}  // namespace

void AttendToEntries(Context& context, const LatentAttendArgs& args) {
  const int width = args.cache.width;
  if (width > kMaxEntryWidth) return context.stream.Fail("an entry is wider than kMaxEntryWidth");
  const int rows = args.out.tensor.rows;
  const int groups = DivideUp(args.out.count, kBlockHeads);
  const int keys = args.listed.count + args.selection.Count(MostVisible(context, args.cache));
  const int strands = std::min(kStrands, Bucket(DivideUp(keys, kRunKeys)));
  const size_t row_bytes = sizeof(float) * args.out.count * strands * (args.out.width + 2);
  const int fitting = static_cast<int>(context.workspace.size() / row_bytes);
  const bool split = strands > 1 && fitting > 0 && rows * groups < 2 * context.multiprocessors;

  AttendParams params = {args, context.pass, context.planes(), 0, nullptr, split ? strands : 1};
  if (split) params.partials = reinterpret_cast<float*>(context.workspace.data());
  const int threads = std::min(kMaxWarps, DivideUp(width, 3 * kSlice)) * kWarpLanes;
  const int bytes = sizeof(TileMemory) + sizeof(uint16_t) * 2 * kTileKeys * SharedRowValues(width);
  const int merging = std::min(kMergeThreads, DivideUp(args.out.width, kWarpLanes) * kWarpLanes);
  for (int count = 0; params.first_row < rows; params.first_row += count) {
    count = split ? std::min(fitting, rows - params.first_row) : rows;
    LaunchDependent(context, AttendToEntriesKernel, {count, groups, params.strands, threads, bytes},
                    params);
    if (!split) continue;
    LaunchDependent(context, MergeStrandsKernel,
                    {count, args.out.count, DivideUp(args.out.width, merging), merging}, params);
  }
}

}  // namespace tandem::cuda
