// The indexer: scores on tensor cores, then an exact radix selection.

#include "kernels/cuda/latent_kernels.h"

namespace tandem::cuda {
namespace {

constexpr int kScoreWarps = 4;
constexpr int kSpanKeys = 512;  // Of a block.
constexpr int kWarpKeys = 16;
constexpr int kGroupHeads = 32;
constexpr int kBatchSlices = 4;
constexpr int kMaxKeepThreads = 1024;
constexpr int kBins = 256;

struct SelectParams {
  Heads queries;
  Heads weights;
  EntryCache keys;
  Selection out;
  PassView pass;
  int planes;
  int first_row;
  Tensor scores;  // A row for each block in x.
};

// Shared memory is [planes, kGroupHeads, SharedRowValues].
TANDEM_DEVICE uint16_t* SharedQuery(const SelectParams& p, int plane, int head) {
  return Shared<uint16_t>() + (plane * kGroupHeads + head) * SharedRowValues(p.keys.width);
}

TANDEM_DEVICE void LoadQueries(const SelectParams& p, int row, int first_head) {
  for (int head = Warp(); head < kGroupHeads; head += kScoreWarps) {
    const int width = first_head + head < p.queries.count ? p.keys.width : 0;
    const float* from = p.queries.at(row, Min(first_head + head, p.queries.count - 1));
    for (int i = 2 * Lane(); i < SharedRowValues(p.keys.width); i += 2 * kWarpLanes) {
      for (int plane = 0; plane < p.planes; ++plane) {
        *reinterpret_cast<uint32_t*>(SharedQuery(p, plane, head) + i) =
            PackPlane(i < width ? from[i] : 0, i + 1 < width ? from[i + 1] : 0, plane);
      }
    }
  }
}

// products[j] = this warp's keys times heads 8j to 8j + 7. The keys are the left operand, which
// each lane reads straight from its own two entries.
TANDEM_DEVICE void Multiply(const SelectParams& p, const void* const (&entries)[2],
                            Floats (&products)[kGroupHeads / 8]) {
  const int width = p.keys.width;
  for (int first = 0; first < width; first += kBatchSlices * kSlice) {
    float values[kBatchSlices][8];
    TANDEM_UNROLL
    for (int i = 0; i < kBatchSlices * 8; ++i) {
      values[i / 8][i % 8] = EntryValue(entries[i / 2 % 2], p.planes, width,
                                        first + i / 4 * 8 + Lane() % 4 * 2 + i % 2);
    }
    TANDEM_UNROLL
    for (int slice = 0; slice < kBatchSlices; ++slice) {
      const int dim = first + slice * kSlice;
      for (int term = dim < width ? 2 * p.planes - 2 : -1; term >= 0; --term) {
        Words keys;
        TANDEM_UNROLL
        for (int i = 0; i < 4; ++i) {
          keys.at[i] = PackPlane(values[slice][2 * i], values[slice][2 * i + 1], LeftPlane(term));
        }
        TANDEM_UNROLL
        for (int j = 0; j < kGroupHeads / 8; j += 2) {
          const int head = 8 * j + Lane() / 16 * 8 + Lane() % 8;
          const Words heads =
              LoadMatrices(SharedQuery(p, RightPlane(term), head) + dim + Lane() / 8 % 2 * 8);
          Mma(products[j], keys, heads.at[0], heads.at[1]);
          Mma(products[j + 1], keys, heads.at[2], heads.at[3]);
        }
      }
    }
  }
}

// A block for each row and span of keys.
TANDEM_KERNEL(kScoreWarps* kWarpLanes) ScoreKeysKernel(SelectParams p) {
  FollowEarlierKernels();
  const int row = p.first_row + BlockX();
  const int visible = p.keys.Visible(p.pass.PositionOf(row));
  const int begin = BlockY() * kSpanKeys;
  const int end = Min(begin + kSpanKeys, visible);
  if (visible <= p.out.most || begin >= end) return;
  const int32_t* pages = PageTableOf(p.pass, row);
  const auto find = [&](int key) -> const void* {
    if (p.planes == 2) return p.keys.Find<float>(pages, Min(key, end - 1));
    return p.keys.Find<uint16_t>(pages, Min(key, end - 1));
  };
  float* scores = RowOf(p.scores, BlockX());

  for (int first_head = 0; first_head < p.queries.count; first_head += kGroupHeads) {
    if (first_head > 0) SyncBlock();
    LoadQueries(p, row, first_head);
    SyncBlock();
    float gains[kGroupHeads / 4];
    TANDEM_UNROLL
    for (int j = 0; j < kGroupHeads / 4; ++j) {
      const int head = first_head + j / 2 * 8 + Lane() % 4 * 2 + j % 2;
      gains[j] = head < p.queries.count ? p.weights.at(row, 0)[head] : 0;
    }
    for (int first = begin + Warp() * kWarpKeys; first < end; first += kScoreWarps * kWarpKeys) {
      const int key = first + Lane() / 4;
      const void* const entries[2] = {find(key), find(key + 8)};
      Floats products[kGroupHeads / 8] = {};
      Multiply(p, entries, products);
      TANDEM_UNROLL
      for (int i = 0; i < 2; ++i) {
        float sum = 0;
        TANDEM_UNROLL
        for (int j = 0; j < kGroupHeads / 4; ++j) {
          sum = fmaf(fmaxf(products[j / 2].at[2 * i + j % 2], 0), gains[j], sum);
        }
        sum = WarpReduce<4>(sum, Plus());
        const int at = key + 8 * i;
        if (Lane() % 4 == 0 && at < end) scores[at] = first_head == 0 ? sum : scores[at] + sum;
      }
    }
  }
}

// Scores above `order` are selected, and the first `ties` of those equal to it.
struct Threshold {
  uint32_t order;
  int ties;
};

struct KeepMemory {
  int histogram[kBins];
  Threshold threshold;
  int above[kMaxKeepThreads / kWarpLanes];  // In each warp's share of the scores.
  int equal[kMaxKeepThreads / kWarpLanes];
};

// For one warp: extends `known` by the byte at `shift`.
TANDEM_DEVICE void ChooseBin(Threshold known, int shift, KeepMemory& memory) {
  constexpr int kLaneBins = kBins / kWarpLanes;
  const int top = kBins - 1 - Lane() * kLaneBins;
  int own = 0;
  for (int bin = top; bin > top - kLaneBins; --bin) own += memory.histogram[bin];
  int through = own;
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const int earlier = Shuffle(through, Max(Lane() - distance, 0));
    if (Lane() >= distance) through += earlier;
  }
  int wanted = known.ties - (through - own);
  if (wanted < 1 || wanted > own) return;
  uint32_t bin = top;
  for (; memory.histogram[bin] < wanted; --bin) wanted -= memory.histogram[bin];
  memory.threshold = {known.order | bin << shift, wanted};
}

TANDEM_DEVICE Threshold FindThreshold(const float* scores, int count, int wanted,
                                      KeepMemory& memory) {
  Threshold known = {0, wanted};
  for (int shift = 24; shift >= 0; shift -= 8) {
    for (int bin = ThreadIndex(); bin < kBins; bin += BlockThreads()) memory.histogram[bin] = 0;
    SyncBlock();
    for (int i = ThreadIndex(); i < count; i += BlockThreads()) {
      const uint32_t bin = (OrderOf(scores[i]) ^ known.order) >> shift;
      if (bin < kBins) AtomicAdd(&memory.histogram[bin], 1);
    }
    SyncBlock();
    if (Warp() == 0) ChooseBin(known, shift, memory);
    SyncBlock();
    known = memory.threshold;
  }
  return known;
}

// A block for each row. An entry's place in the selection is counted, so timing cannot move it.
TANDEM_KERNEL(kMaxKeepThreads) KeepLargestKernel(SelectParams p) {
  FollowEarlierKernels();
  const int row = p.first_row + BlockX();
  const int visible = p.keys.Visible(p.pass.PositionOf(row));
  int32_t* out = p.out.row(row);
  if (visible <= p.out.most) {
    for (int i = ThreadIndex(); i < visible; i += BlockThreads()) out[i] = i;
    return;
  }
  KeepMemory& memory = *Shared<KeepMemory>();
  const float* scores = RowOf(p.scores, BlockX());
  const Threshold threshold = FindThreshold(scores, visible, p.out.most, memory);

  const int share = DivideUp(visible, BlockThreads()) * kWarpLanes;
  const int end = Min(visible, (Warp() + 1) * share);
  int above = 0;
  int equal = 0;
  const auto walk = [&](bool write) {
    for (int first = Warp() * share; first < end; first += kWarpLanes) {
      const int key = first + Lane();
      const uint32_t order = key < end ? OrderOf(scores[key]) : 0;
      const bool is_above = order > threshold.order;
      const bool is_equal = key < end && order == threshold.order;
      const uint32_t aboves = Ballot(is_above);
      const uint32_t equals = Ballot(is_equal);
      const uint32_t earlier = (1U << Lane()) - 1;
      const int ties = equal + CountBits(equals & earlier);
      if (write && (is_above || (is_equal && ties < threshold.ties))) {
        out[above + CountBits(aboves & earlier) + Min(ties, threshold.ties)] = key;
      }
      above += CountBits(aboves);
      equal += CountBits(equals);
    }
  };
  walk(false);
  if (Lane() == 0) {
    memory.above[Warp()] = above;
    memory.equal[Warp()] = equal;
  }
  SyncBlock();
  above = equal = 0;
  for (int warp = 0; warp < Warp(); ++warp) {
    above += memory.above[warp];
    equal += memory.equal[warp];
  }
  walk(true);
}

}  // namespace

void SelectEntries(Context& context, Heads queries, Heads weights, const EntryCache& keys,
                   Selection out) {
  const int visible = MostVisible(context, keys);
  const int room = Bucket(std::max(visible, out.most));
  // As many rows at a time as the workspace holds scores for.
  const int batch = static_cast<int>(context.workspace.size() / sizeof(float) / room);
  if (batch == 0) {
    return context.stream.Fail("the indexer cannot score so many positions (see --context)");
  }
  for (int first = 0; first < queries.tensor.rows; first += batch) {
    const int rows = std::min(batch, queries.tensor.rows - first);
    const Tensor scores = {reinterpret_cast<float*>(context.workspace.data()), rows, room};
    const SelectParams params = {queries,      weights,          keys,  out,
                                 context.pass, context.planes(), first, scores};
    if (visible > out.most) {
      LaunchDependent(
          context, ScoreKeysKernel,
          {.x = rows,
           .y = DivideUp(room, kSpanKeys),
           .threads = kScoreWarps * kWarpLanes,
           .shared_bytes = 2 * context.planes() * kGroupHeads * SharedRowValues(keys.width)},
          params);
    }
    LaunchDependent(context, KeepLargestKernel,
                    {.x = rows,
                     .threads = std::clamp(room / 16, kWarpLanes, kMaxKeepThreads),
                     .shared_bytes = static_cast<int>(sizeof(KeepMemory))},
                    params);
  }
}

}  // namespace tandem::cuda
