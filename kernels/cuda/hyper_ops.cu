#include "kernels/ops/hyper_connections.h"

#include <algorithm>

#include "kernels/cuda/device.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxCollapseThreads = 1024;
constexpr int kMaxLogits = kMaxStreams * (kMaxStreams + 2);
static_assert(kMaxLogits <= kWarpLanes);

// A block for each kThreads columns of each row.
LaunchShape ThreadForEach(int rows, int columns) {
  return {.x = rows, .y = DivideUp(columns, kThreads), .threads = kThreads};
}

TANDEM_DEVICE int Column() { return BlockY() * kThreads + ThreadIndex(); }

struct CollapseParams {
  StreamMixing mixing;
  Tensor streams;
  Tensor products;
  Tensor routes;
  Tensor out;
};

struct CollapseMemory {
  float squares[kMaxCollapseThreads / kWarpLanes];
  float logits[kMaxLogits];
};

// One warp. Lane kMaxStreams * i + j holds M[i][j], or 0 outside the matrix.
TANDEM_DEVICE void WriteRoutes(const StreamMixing& mixing, const float* logits, float* routes) {
  const int n = mixing.streams;
  const int i = Lane() / kMaxStreams;
  const int j = Lane() % kMaxStreams;
  const bool inside = i < n && j < n;
  if (Lane() < n) routes[Lane()] = 2 * Sigmoid(logits[n + Lane()]);

  const float logit = logits[2 * n + Min(i, n - 1) * n + Min(j, n - 1)];
  const float largest = WarpReduce<kMaxStreams>(logit, Larger());
  float m = inside ? Exp(logit - largest) : 0;
  const float total = WarpReduce<kMaxStreams>(m, Plus());
  if (inside) m = m / total + mixing.epsilon;
  for (int turn = 1; turn < 2 * mixing.iterations; ++turn) {
    const int step = turn % 2 == 1 ? kMaxStreams : 1;  // Down a column, or along a row.
    float sum = m;
    TANDEM_UNROLL
    for (int distance = 1; distance < kMaxStreams; distance *= 2) {
      sum += Shuffle(sum, Lane() ^ distance * step);
    }
    if (inside) m /= sum + mixing.epsilon;
  }
  if (inside) routes[n + i * n + j] = m;
}

// A block for each row.
TANDEM_KERNEL(kMaxCollapseThreads) CollapseKernel(CollapseParams p) {
  FollowEarlierKernels();
  CollapseMemory& shared = *Shared<CollapseMemory>();
  const StreamMixing& mixing = p.mixing;
  const int n = mixing.streams;
  const int row = BlockX();
  const int k = ThreadIndex();
  const float* x = RowOf(p.streams, row);
  float squares = 0;
  for (int at = k; at < p.streams.columns; at += BlockThreads()) {
    squares = fmaf(x[at], x[at], squares);
  }
  squares = BlockReduce(squares, Plus(), shared.squares);
  if (k < mixing.base.columns) {
    float sum = 0;
    for (int at = k; at < p.products.columns; at += mixing.base.columns) {
      sum += RowOf(p.products, row)[at];
    }
    const float rms = sqrtf(squares / static_cast<float>(p.streams.columns) + mixing.norm_epsilon);
    shared.logits[k] = sum / rms * mixing.scale.data[Min(k / n, 2)] + mixing.base.data[k];
  }
  SyncBlock();

  float pre[kMaxStreams];
  TANDEM_UNROLL
  for (int i = 0; i < kMaxStreams; ++i) {
    pre[i] = Sigmoid(shared.logits[Min(i, n - 1)]) + mixing.epsilon;
  }
  for (int column = k; column < p.out.columns; column += BlockThreads()) {
    float sum = 0;
    TANDEM_UNROLL
    for (int i = 0; i < kMaxStreams; ++i) {
      if (i < n) sum = fmaf(pre[i], x[i * p.out.columns + column], sum);
    }
    RowOf(p.out, row)[column] = sum;
  }
  if (p.routes.data != nullptr && Warp() == 0) {
    WriteRoutes(mixing, shared.logits, RowOf(p.routes, row));
  }
}

struct ExpandParams {
  Tensor y;
  Tensor routes;
  Tensor streams;
  int count;
};

TANDEM_KERNEL(kThreads) ExpandKernel(ExpandParams p) {
  FollowEarlierKernels();
  const int n = p.count;
  const int width = p.y.columns;
  if (Column() >= width) return;
  const float* routes = RowOf(p.routes, BlockX());
  const float y = RowOf(p.y, BlockX())[Column()];
  float* x = RowOf(p.streams, BlockX()) + Column();
  float before[kMaxStreams];
  TANDEM_UNROLL
  for (int i = 0; i < kMaxStreams; ++i) before[i] = i < n ? x[i * width] : 0;
  for (int j = 0; j < n; ++j) {
    float sum = routes[j] * y;
    TANDEM_UNROLL
    for (int i = 0; i < kMaxStreams; ++i) {
      if (i < n) sum = fmaf(routes[n + i * n + j], before[i], sum);
    }
    x[j * width] = sum;
  }
}

struct RememberParams {
  Tensor rows;
  Ring ring;
  PassView pass;
};

template <class Element>
TANDEM_KERNEL(kThreads)
RememberKernel(RememberParams p) {
  FollowEarlierKernels();
  const DeviceRange range = p.pass.RangeOf(BlockX());
  const int position = p.pass.PositionOf(BlockX());
  const int end = range.first_position + range.rows - range.held_rows;
  if (Column() >= p.ring.width || position >= end || position < end - p.ring.span) return;
  Put(RowOf(p.rows, BlockX())[Column()], p.ring.Find<Element>(range.slot, position) + Column());
}

struct ListParams {
  Tensor keys;
  Ring ring;
  void* copies;
  const void** addresses;
  PassView pass;
};

// A thread copies one value of its row's key, and writes one address of its list.
template <class Element>
TANDEM_KERNEL(kThreads)
ListKernel(ListParams p) {
  FollowEarlierKernels();
  const int row = BlockX();
  Element* own = static_cast<Element*>(p.copies) + static_cast<size_t>(row) * p.ring.width;
  if (Column() < p.ring.width) Put(RowOf(p.keys, row)[Column()], own + Column());
  if (Column() >= p.ring.listed()) return;
  const DeviceRange range = p.pass.RangeOf(row);
  const int own_position = p.pass.PositionOf(row);
  const int position =
      p.ring.LastListed(range.first_position, own_position) + 1 - p.ring.listed() + Column();
  const Element* key = nullptr;
  if (position >= range.first_position) {
    key = own + static_cast<ptrdiff_t>(position - own_position) * p.ring.width;
  } else if (position >= 0) {
    key = p.ring.Find<Element>(range.slot, position);
  }
  p.addresses[static_cast<size_t>(row) * p.ring.listed() + Column()] = key;
}

struct PoolParams {
  Pooling pooling;
  Tensor tokens;
  Ring ring;
  Tensor out;
  PassView pass;
};

TANDEM_KERNEL(kThreads) PoolKernel(PoolParams p) {
  FollowEarlierKernels();
  if (Column() >= p.out.columns) return;
  const int row = BlockX();
  const int ratio = p.pooling.ratio;
  const DeviceRange range = p.pass.RangeOf(row);
  const int position = p.pass.PositionOf(row);
  float* out = RowOf(p.out, row) + Column();
  if ((position + 1) % ratio != 0) {
    *out = 0;
    return;
  }
  // Calls use(value, gate) for each of the entry's tokens, in order.
  const auto for_each_token = [&](auto use) {
    for (int at = Max(0, position + 1 - p.pooling.span()); at <= position; ++at) {
      const float* token = at < range.first_position ? p.ring.Find<float>(range.slot, at)
                                                     : RowOf(p.tokens, row + at - position);
      const int column =
          Column() + (p.pooling.overlap && position - at < ratio ? p.out.columns : 0);
      use(token[column],
          token[p.tokens.columns / 2 + column] + RowOf(p.pooling.gate_bias, at % ratio)[column]);
    }
  };
  float largest = -INFINITY;
  for_each_token([&](float /*value*/, float gate) { largest = Max(largest, gate); });
  float weights = 0;
  float sum = 0;
  for_each_token([&](float value, float gate) {
    const float weight = Exp(gate - largest);
    weights += weight;
    sum = fmaf(weight, value, sum);
  });
  *out = sum / weights;
}

class CudaHyperOps : public HyperOps {
 public:
  explicit CudaHyperOps(Context& context) : context_(context) {}

  void Collapse(const StreamMixing& mixing, Tensor streams, Tensor products, Tensor routes,
                Tensor out) override {
    const int warps =
        std::min(DivideUp(out.columns, 4 * kWarpLanes), kMaxCollapseThreads / kWarpLanes);
    LaunchDependent(
        context_, CollapseKernel,
        {.x = out.rows, .threads = warps * kWarpLanes, .shared_bytes = sizeof(CollapseMemory)},
        {mixing, streams, products, routes, out});
  }

  void Expand(Tensor y, Tensor routes, Tensor streams) override {
    LaunchDependent(context_, ExpandKernel, ThreadForEach(y.rows, y.columns),
                    {y, routes, streams, streams.columns / y.columns});
  }

  size_t BytesPerSlot(const Ring& ring) const override { return ring.Bytes(context_.precision); }

  void Remember(Tensor rows, const Ring& ring) override {
    LaunchDependent(
        context_, ring.IsFloat32(context_.precision) ? RememberKernel<float> : RememberKernel<Half>,
        ThreadForEach(rows.rows, ring.width), {rows, ring, context_.pass});
  }

  void ListWindow(Tensor keys, const Ring& ring, Tensor copies, const void** addresses) override {
    LaunchDependent(context_,
                    ring.IsFloat32(context_.precision) ? ListKernel<float> : ListKernel<Half>,
                    ThreadForEach(keys.rows, std::max(ring.width, ring.listed())),
                    {keys, ring, copies.data, addresses, context_.pass});
  }

  void Pool(const Pooling& pooling, Tensor tokens, const Ring& ring, Tensor out) override {
    LaunchDependent(context_, PoolKernel, ThreadForEach(out.rows, out.columns),
                    {pooling, tokens, ring, out, context_.pass});
  }

 private:
  Context& context_;
};

}  // namespace

std::shared_ptr<HyperOps> NewHyperOps(Context& context) {
  return std::make_shared<CudaHyperOps>(context);
}

}  // namespace tandem::cuda
