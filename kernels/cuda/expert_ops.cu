// Routing and the products of a mixture of experts. The host never learns what was chosen: grids
// are sized for the worst case, and the blocks that are not needed leave at once.

#include "kernels/ops/experts.h"

#include <algorithm>

#include "kernels/cuda/product_tiles.h"
#include "kernels/ops/routing_math.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kManyRowTiles = 4;
constexpr float kLowest = -0x1.fffffep127F;

struct RouteParams {
  Routing routing;
  Tensor logits;
  const float* bias;
  ExpertChoices choices;
  bool choose;
};

// Sorts as the value does, and among equals puts the lower index higher.
TANDEM_DEVICE uint64_t KeyOf(const float* values, int index) {
  return uint64_t{OrderOf(values[index])} << 32 | ~static_cast<uint32_t>(index);
}

TANDEM_DEVICE void Score(const Routing& routing, const float* logits, float* scores) {
  float largest = kLowest;
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) largest = Max(largest, logits[i]);
  largest = WarpReduce(largest, Larger());
  float total = 0;
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) {
    scores[i] = ScoreOf(routing.score, logits[i], largest);
    total += scores[i];
  }
  if (routing.score != ExpertScore::kSoftmax) return;
  total = WarpReduce(total, Plus());
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) scores[i] /= total;
}

// A lane for each group.
TANDEM_DEVICE void KeepBestGroups(const Routing& routing, float* ranks, float* sums) {
  const int size = routing.experts / routing.groups;
  for (int group = Lane(); group < routing.groups; group += kWarpLanes) {
    float best = kLowest;
    float second = kLowest;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = Max(second, Min(best, ranks[i]));
      best = Max(best, ranks[i]);
    }
    sums[group] = Max(kLowest, best + second);
  }
  SyncWarp();
  for (int group = Lane(); group < routing.groups; group += kWarpLanes) {
    int better = 0;
    for (int i = 0; i < routing.groups; ++i) better += KeyOf(sums, i) > KeyOf(sums, group);
    if (better < routing.chosen_groups) continue;
    for (int i = group * size; i < (group + 1) * size; ++i) ranks[i] = -INFINITY;
  }
  SyncWarp();
}

// Lane i gets the i-th best expert.
TANDEM_DEVICE int Choose(const RouteParams& p, const float* scores, float* ranks) {
  const Routing& routing = p.routing;
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) {
    // Even NaN ranks above an expert of a group that is dropped.
    ranks[i] = Max(kLowest, scores[i] + (p.bias != nullptr ? p.bias[i] : 0));
  }
  SyncWarp();
  if (routing.chosen_groups < routing.groups) {
    KeepBestGroups(routing, ranks, ranks + routing.experts);
  }
  int expert = 0;
  uint64_t last = ~uint64_t{0};
  for (int place = 0; place < routing.chosen; ++place) {
    uint64_t best = 0;
    for (int i = Lane(); i < routing.experts; i += kWarpLanes) {
      const uint64_t key = KeyOf(ranks, i);
      if (key < last) best = Max(best, key);
    }
    last = WarpReduce(best, Larger());
    if (Lane() == place) expert = ~static_cast<uint32_t>(last);
  }
  return expert;
}

// A warp for each row.
TANDEM_KERNEL(kWarpLanes) RouteKernel(RouteParams p) {
  static_assert(kMaxChosenExperts <= kWarpLanes);
  auto* scores = Shared<float>();  // [experts], then as many ranks, then a sum for each group
  Score(p.routing, RowOf(p.logits, BlockX()), scores);
  SyncWarp();
  float* experts = RowOf(p.choices.experts, BlockX());
  const bool live = Lane() < p.routing.chosen;
  int expert = 0;
  if (p.choose) {
    expert = Choose(p, scores, scores + p.routing.experts);
    if (live) experts[Lane()] = expert;
  } else if (live) {
    expert = experts[Lane()];
  }
  const float score = live ? scores[expert] : 0;
  const float total = WarpReduce(score, Plus());
  if (live) RowOf(p.choices.weights, BlockX())[Lane()] = WeightOf(p.routing, score, total);
}

// Choices of one expert that one block multiplies.
struct Batch {
  int expert;
  int first;  // Into Grouping::order.
  int count;  // 0 in the batches that are not needed.
};

struct Grouping {
  int* order;  // The choices, expert by expert. A result does not depend on its place here.
  Batch* batches;
  int batch_count;
  int batch_size;
};

struct GroupParams {
  const float* experts;
  int choices;
  int expert_count;
  Grouping grouping;
};

// The sum of the values of the lanes below this one.
TANDEM_DEVICE int SumBelow(int value) {
  int sum = value;
  TANDEM_UNROLL
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const int lower = Shuffle(sum, Max(Lane() - distance, 0));
    if (Lane() >= distance) sum += lower;
  }
  return sum - value;
}

// Turns each expert's count into its first place in the order, and lists the batches. One warp.
TANDEM_DEVICE void PlaceExperts(const GroupParams& p, int* counts) {
  const Grouping& grouping = p.grouping;
  int placed = 0;
  int listed = 0;
  for (int expert = Lane(); expert - Lane() < p.expert_count; expert += kWarpLanes) {
    const int count = expert < p.expert_count ? counts[expert] : 0;
    const int first = placed + SumBelow(count);
    int batch = listed + SumBelow(DivideUp(count, grouping.batch_size));
    for (int done = 0; done < count; done += grouping.batch_size) {
      grouping.batches[batch++] = {expert, first + done, Min(grouping.batch_size, count - done)};
    }
    if (expert < p.expert_count) counts[expert] = first;
    placed = Shuffle(first + count, kWarpLanes - 1);
    listed = Shuffle(batch, kWarpLanes - 1);
  }
  for (int i = listed + Lane(); i < grouping.batch_count; i += kWarpLanes) grouping.batches[i] = {};
}

// A counting sort by one block.
TANDEM_KERNEL(kThreads) GroupKernel(GroupParams p) {
  auto* counts = Shared<int>();  // [expert_count]
  for (int i = ThreadIndex(); i < p.expert_count; i += kThreads) counts[i] = 0;
  SyncBlock();
  const auto count = [&](int choice) {
    return AtomicAdd(counts + static_cast<int>(p.experts[choice]), 1);
  };
  for (int i = ThreadIndex(); i < p.choices; i += kThreads) count(i);
  SyncBlock();
  if (Warp() == 0) PlaceExperts(p, counts);
  SyncBlock();
  for (int i = ThreadIndex(); i < p.choices; i += kThreads) p.grouping.order[count(i)] = i;
}

struct ExpertParams {
  MatrixView weights;
  Grouping grouping;
  Tensor in;
  int fan_out;  // Choice i reads row i / fan_out, and writes row i.
  Tensor out;
  int planes;
};

// A block for each batch and panel.
template <class Format, int kRowTiles>
TANDEM_KERNEL(kNarrowThreads)
ExpertKernel(ExpertParams p) {
  const Batch batch = p.grouping.batches[BlockX()];
  if (batch.count == 0) return;
  const int* choices = p.grouping.order + batch.first;
  const float* rows[kRowTiles];
  TANDEM_UNROLL
  for (int row_tile = 0; row_tile < kRowTiles; ++row_tile) {
    const int at = row_tile * kTileRows + Lane() / 4;
    rows[row_tile] = at < batch.count ? RowOf(p.in, choices[at] / p.fan_out) : nullptr;
  }
  MultiplyNarrow<Format, kRowTiles>(
      p.weights.At(batch.expert), BlockY(), TermsOf(p.weights, p.planes),
      DivideUp(batch.count, kTileRows),
      [&](int row_tile, int slab, int plane) {
        return LoadSlab(rows[row_tile], p.weights.columns, slab, plane);
      },
      [&](int tile, int row_tile, const Floats& sums) {
        StoreTile(p.weights, nullptr, tile, sums, [&](int in_tile) {
          const int at = row_tile * kTileRows + in_tile;
          return at < batch.count ? RowOf(p.out, choices[at]) : nullptr;
        });
      });
}

struct CombineParams {
  Tensor results;  // [rows * chosen, columns]
  Tensor weights;
  Tensor out;
};

TANDEM_KERNEL(kThreads) CombineKernel(CombineParams p) {
  const int column = BlockY() * kThreads + ThreadIndex();
  if (column >= p.out.columns) return;
  const int chosen = p.weights.columns;
  float sum = 0;
  for (int choice = BlockX() * chosen; choice < (BlockX() + 1) * chosen; ++choice) {
    sum = fmaf(p.weights.data[choice], RowOf(p.results, choice)[column], sum);
  }
  RowOf(p.out, BlockX())[column] = sum;
}

struct GateParams {
  const float* gates;
  Tensor values;
};

TANDEM_KERNEL(kThreads) GateKernel(GateParams p) {
  const int column = BlockY() * kThreads + ThreadIndex();
  if (column < p.values.columns) RowOf(p.values, BlockX())[column] *= Sigmoid(p.gates[BlockX()]);
}

LaunchShape ThreadForEach(Tensor values) {
  return {.x = values.rows, .y = DivideUp(values.columns, kThreads), .threads = kThreads};
}

// Lays the grouping of the choices in `experts` out in `memory`.
Grouping GroupingIn(Tensor memory, Tensor experts, int expert_count) {
  const int choices = experts.size();
  auto* order = reinterpret_cast<int*>(memory.data);
  const int batch_size = kTileRows * (experts.rows <= kTileRows ? 1 : kManyRowTiles);
  // An expert has at most one batch that is not full.
  const int batches = std::min(choices, expert_count + choices / batch_size);
  return {order, reinterpret_cast<Batch*>(order + choices), batches, batch_size};
}

class CudaExpertOps : public ExpertOps {
 public:
  explicit CudaExpertOps(Context& context) : context_(context) {}

  void Route(const Routing& routing, Tensor logits, Tensor bias, bool choose,
             ExpertChoices choices) override {
    const int shared_bytes = sizeof(float) * (2 * routing.experts + routing.groups);
    Launch(context_, RouteKernel,
           {.x = logits.rows, .threads = kWarpLanes, .shared_bytes = shared_bytes},
           {routing, logits, bias.data, choices, choose});
  }

  void Activate(Tensor in, Tensor experts, const Matrix& gate_up, Tensor order,
                Tensor inner) override {
    const int count = gate_up.shape().count;
    const Grouping grouping = GroupingIn(order, experts, count);
    Launch(context_, GroupKernel,
           {.threads = kThreads, .shared_bytes = static_cast<int>(sizeof(int) * count)},
           {experts.data, inner.rows, count, grouping});
    Multiply(in, experts.columns, gate_up, grouping, inner);
  }

  void Combine(Tensor inner, ExpertChoices choices, const Matrix& down, Tensor order,
               Tensor scratch, Tensor out) override {
    Multiply(inner, 1, down, GroupingIn(order, choices.experts, down.shape().count), scratch);
    Launch(context_, CombineKernel, ThreadForEach(out), {scratch, choices.weights, out});
  }

  void GateRows(Tensor gates, Tensor values) override {
    Launch(context_, GateKernel, ThreadForEach(values), {gates.data, values});
  }

 private:
  // An expert's batches are neighbours in the grid, so that the L2 cache serves all but one.
  void Multiply(Tensor in, int fan_out, const Matrix& weights, const Grouping& grouping,
                Tensor out) {
    const MatrixView& view = static_cast<const DeviceMatrix&>(weights).view();
    const int row_tiles = grouping.batch_size / kTileRows;
    WithFormat(view, [&](auto format) {
      using Format = decltype(format);
      Launch(context_,
             row_tiles == 1 ? ExpertKernel<Format, 1> : ExpertKernel<Format, kManyRowTiles>,
             {.x = grouping.batch_count,
              .y = view.panels(),
              .threads = kNarrowThreads,
              .shared_bytes = NarrowSharedBytes(row_tiles)},
             {view, grouping, in, fan_out, out, context_.planes()});
    });
  }

  Context& context_;
};

}  // namespace

std::shared_ptr<ExpertOps> NewExpertOps(Context& context) {
  return std::make_shared<CudaExpertOps>(context);
}

}  // namespace tandem::cuda
