#include "kernels/ops/delta_attention.h"

#include <algorithm>

#include "kernels/cuda/device.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpLanes;
constexpr int kLaneValues = kMaxDeltaHeadDim / kWarpLanes;  // When a warp holds one head's vector.
constexpr int kMaxMixWarps = 32;

// A matrix's columns do not meet, so a block takes a strip of them. kKeyLanes neighbouring lanes
// share kThreadColumns columns, and keep them in registers for all the rows of a range.
constexpr int kKeyLanes = 8;
constexpr int kThreadColumns = 2;
constexpr int kKeyQuads = kMaxDeltaHeadDim / 4;
constexpr int kThreadQuads = kKeyQuads / kKeyLanes;
constexpr int kStripColumns = kThreads / kKeyLanes * kThreadColumns;
constexpr int kStripQuads = kKeyQuads * kStripColumns;
constexpr int kStagedRows = 16;
constexpr int kStagingBatch = 4;  // Rows that are loaded without a branch, to wait only once.
static_assert(kThreads == kMaxDeltaHeadDim && kStripColumns <= kThreads);

TANDEM_DEVICE float Widen(float value) { return value; }
TANDEM_DEVICE float Widen(Half bits) { return FirstOf(bits); }

// A slot holds each head's strips, padded with zeros, as [kThreadColumns, kThreadQuads, kThreads]
// quads of keys. Then comes the history: [taps - 1, channels], position p in row p % (taps - 1).
TANDEM_HOST_DEVICE int Strips(const DeltaShape& shape) {
  return DivideUp(shape.value_dim, kStripColumns);
}

TANDEM_HOST_DEVICE size_t HistoryOffset(const DeltaShape& shape) {
  return sizeof(Floats) * kStripQuads * Strips(shape) * shape.value_heads;
}

TANDEM_DEVICE std::byte* SlotOf(const DeltaArgs& args, const DeviceRange& range) {
  return args.state.data + range.slot * args.state.slot_stride;
}

template <class Element>
TANDEM_DEVICE Element* History(const DeltaArgs& args, const DeviceRange& range, int position) {
  return reinterpret_cast<Element*>(SlotOf(args, range) + HistoryOffset(args.shape)) +
         position % (args.shape.taps - 1) * args.shape.channels();
}

struct DeltaParams {
  DeltaArgs args;
  PassView pass;
};

template <class Element>
TANDEM_DEVICE float Convolve(const DeltaArgs& args, const DeviceRange& range, int row,
                             int channel) {
  float sum = 0;
  for (int tap = 0; tap < args.shape.taps; ++tap) {
    const int from = row - (args.shape.taps - 1) + tap;
    const int position = range.first_position + from - range.first_row;
    Element input = 0;
    if (from >= range.first_row) {
      Put(args.qkv.row(from)[channel], &input);
    } else if (position >= 0) {
      input = History<Element>(args, range, position)[channel];
    }
    sum = fmaf(RowOf(args.convolution, tap)[channel], Widen(input), sum);
  }
  return sum * Sigmoid(sum);
}

// max(x, 0) + ln(1 + t) for t = exp(-|x|), by the series of 2 atanh(t / (2 + t)).
TANDEM_DEVICE float Softplus(float x) {
  const float t = Exp(-fabsf(x));
  const float s = t / (2 + t);
  float sum = 0;
  TANDEM_UNROLL
  for (int k = 15; k >= 1; k -= 2) sum = fmaf(sum, s * s, 2.0F / static_cast<float>(k));
  return fmaf(s, sum, Max(x, 0.0F));
}

TANDEM_DEVICE float Decay(const DeltaArgs& args, int row, int head, int key) {
  const int column = args.shape.decay_by_channel ? head * args.shape.key_dim + key : head;
  const float z = args.decay.row(row)[column] + args.decay_bias.data[column];
  const float rate = args.decay_rate.data[head];
  return Exp(args.lower_bound < 0 ? args.lower_bound * Sigmoid(rate * z) : -rate * Softplus(z));
}

// Fills each row of the scratch with q, k, v and exp(g). A warp takes one head's q, or its k, or
// its v and exp(g).
template <class Element>
TANDEM_KERNEL(kThreads)
PrepareKernel(DeltaParams p) {
  FollowEarlierKernels();
  const DeltaShape& shape = p.args.shape;
  const int row = BlockX();
  const int vector = BlockY() * kWarps + Warp();
  const int head = vector - 2 * shape.key_heads;
  if (head >= shape.value_heads) return;
  const DeviceRange range = p.pass.RangeOf(row);
  const int dim = head < 0 ? shape.key_dim : shape.value_dim;
  const int first = head < 0 ? vector * dim : 2 * shape.key_columns() + head * dim;
  float* out = RowOf(p.args.scratch, row);

  float values[kLaneValues];
  float squares = 0;
  TANDEM_UNROLL
  for (int i = 0; i < kLaneValues; ++i) {
    const int at = i * kWarpLanes + Lane();
    values[i] = at < dim ? Convolve<Element>(p.args, range, row, first + at) : 0;
    squares = fmaf(values[i], values[i], squares);
  }
  float scale = 1;
  if (head < 0) {
    squares = WarpReduce(squares, Plus()) + kUnitLengthEpsilon;
    scale = 1 / sqrtf(vector < shape.key_heads ? squares * static_cast<float>(dim) : squares);
  }
  TANDEM_UNROLL
  for (int i = 0; i < kLaneValues; ++i) {
    const int at = i * kWarpLanes + Lane();
    if (at < dim) out[first + at] = values[i] * scale;
    if (head >= 0 && at < shape.key_dim) {
      out[shape.channels() + head * shape.key_dim + at] = Decay(p.args, row, head, at);
    }
  }
}

// What one position does to a strip, padded with zeros.
struct Update {
  Floats query[kKeyQuads];
  Floats key[kKeyQuads];
  Floats decay[kKeyQuads];
  float value[kStripColumns];
  float strength;
};

// The whole block.
TANDEM_DEVICE void Stage(const DeltaArgs& args, int row, Update& update) {
  const DeltaShape& shape = args.shape;
  const int head = BlockY();
  const int i = ThreadIndex();
  const float* in = RowOf(args.scratch, row);
  const int key = head / (shape.value_heads / shape.key_heads) * shape.key_dim + i;
  const int column = BlockZ() * kStripColumns + i;
  const bool has_key = i < shape.key_dim;
  const bool has_value = i < kStripColumns && column < shape.value_dim;
  const float q = has_key ? in[key] : 0;
  const float k = has_key ? in[shape.key_columns() + key] : 0;
  const float decay = has_key ? in[shape.channels() + head * shape.key_dim + i] : 0;
  const float v = has_value ? in[2 * shape.key_columns() + head * shape.value_dim + column] : 0;
  update.query[i / 4].at[i % 4] = q;
  update.key[i / 4].at[i % 4] = k;
  update.decay[i / 4].at[i % 4] = decay;
  if (i < kStripColumns) update.value[i] = v;
}

// One thread's part of a strip.
struct Tile {
  TANDEM_DEVICE static int FirstColumn() { return ThreadIndex() / kKeyLanes * kThreadColumns; }

  template <class Use>
  TANDEM_DEVICE void ForEachQuad(Floats* strip, Use use) {
    TANDEM_UNROLL
    for (int c = 0; c < kThreadColumns; ++c) {
      TANDEM_UNROLL
      for (int j = 0; j < kThreadQuads; ++j) {
        use(quads[c][j], strip[(c * kThreadQuads + j) * kThreads + ThreadIndex()]);
      }
    }
  }

  // Returns this thread's column `c` of S^T q.
  TANDEM_DEVICE float Apply(const Update& update, int c) {
    const int own = ThreadIndex() % kKeyLanes;
    Floats sums = {};
    TANDEM_UNROLL
    for (int j = 0; j < kThreadQuads; ++j) {
      const Floats decay = update.decay[j * kKeyLanes + own];
      const Floats key = update.key[j * kKeyLanes + own];
      TANDEM_UNROLL
      for (int i = 0; i < 4; ++i) {
        quads[c][j].at[i] *= decay.at[i];
        sums.at[i] = fmaf(quads[c][j].at[i], key.at[i], sums.at[i]);
      }
    }
    const float change = update.strength * (update.value[FirstColumn() + c] - Total(sums));
    sums = {};
    TANDEM_UNROLL
    for (int j = 0; j < kThreadQuads; ++j) {
      const Floats key = update.key[j * kKeyLanes + own];
      const Floats query = update.query[j * kKeyLanes + own];
      TANDEM_UNROLL
      for (int i = 0; i < 4; ++i) {
        quads[c][j].at[i] = fmaf(key.at[i], change, quads[c][j].at[i]);
        sums.at[i] = fmaf(quads[c][j].at[i], query.at[i], sums.at[i]);
      }
    }
    return Total(sums);
  }

  TANDEM_DEVICE static float Total(const Floats& sums) {
    return WarpReduce<kKeyLanes>((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]), Plus());
  }

  Floats quads[kThreadColumns][kThreadQuads];
};

// The blocks of a range share its channels.
template <class Element>
TANDEM_DEVICE void Remember(const DeltaArgs& args, const DeviceRange& range) {
  const DeltaShape& shape = args.shape;
  const int kept = range.rows - range.held_rows;
  const int threads = shape.value_heads * Strips(shape) * kThreads;
  const int thread = (BlockY() * Strips(shape) + BlockZ()) * kThreads + ThreadIndex();
  for (int row = Max(0, kept - (shape.taps - 1)); row < kept; ++row) {
    Element* history = History<Element>(args, range, range.first_position + row);
    for (int channel = thread; channel < shape.channels(); channel += threads) {
      Put(args.qkv.row(range.first_row + row)[channel], history + channel);
    }
  }
}

// A block for each range, value head and strip. It writes S^T q to `out`.
template <class Element>
TANDEM_KERNEL(kThreads)
RecurKernel(DeltaParams p) {
  FollowEarlierKernels();
  const DeltaArgs& args = p.args;
  const DeviceRange range = p.pass.ranges[BlockX()];
  const int head = BlockY();
  const int dim = args.shape.value_dim;
  const int column = BlockZ() * kStripColumns + Tile::FirstColumn();
  const bool writes = args.out.data != nullptr && ThreadIndex() % kKeyLanes == 0;
  Update* updates = Shared<Update>();
  Floats* strip = reinterpret_cast<Floats*>(SlotOf(args, range)) +
                  (head * Strips(args.shape) + BlockZ()) * kStripQuads;
  Tile tile = {};
  if (range.first_position > 0) {
    tile.ForEachQuad(strip, [](Floats& own, const Floats& stored) { own = stored; });
  }
  for (int first = 0; first < range.rows; first += kStagedRows) {
    const int rows = Min(range.rows - first, int{kStagedRows});
    const int top = range.first_row + first;
    for (int batch = 0; batch < rows; batch += kStagingBatch) {
      TANDEM_UNROLL
      for (int i = 0; i < kStagingBatch; ++i) {
        Stage(args, top + Min(batch + i, rows - 1), updates[batch + i]);
      }
    }
    if (ThreadIndex() < rows) {
      updates[ThreadIndex()].strength = Sigmoid(args.strength.row(top + ThreadIndex())[head]);
    }
    SyncBlock();
    for (int i = 0; i < rows; ++i) {
      float reads[kThreadColumns];
      TANDEM_UNROLL
      for (int c = 0; c < kThreadColumns; ++c) reads[c] = tile.Apply(updates[i], c);
      TANDEM_UNROLL
      for (int c = 0; c < kThreadColumns; ++c) {
        if (writes && column + c < dim)
          RowOf(args.out, top + i)[head * dim + column + c] = reads[c];
      }
      if (first + i + 1 == range.rows - range.held_rows) {
        tile.ForEachQuad(strip, [](const Floats& own, Floats& stored) { stored = own; });
      }
    }
    SyncBlock();
  }
  Remember<Element>(args, range);
}

// A warp normalises and gates one head of one row of `out`.
TANDEM_KERNEL(kThreads) GateKernel(DeltaArgs args) {
  FollowEarlierKernels();
  const int head = BlockY() * kWarps + Warp();
  if (head >= args.shape.value_heads) return;
  const int dim = args.shape.value_dim;
  float* out = RowOf(args.out, BlockX()) + head * dim;
  const float* gates = args.gate.row(BlockX()) + head * dim;
  float squares = 0;
  for (int at = Lane(); at < dim; at += kWarpLanes) squares = fmaf(out[at], out[at], squares);
  squares = WarpReduce(squares, Plus());
  const float scale = 1 / sqrtf(squares / static_cast<float>(dim) + args.epsilon);
  for (int at = Lane(); at < dim; at += kWarpLanes) {
    const float gate = Sigmoid(gates[at]) * (args.silu_gate ? gates[at] : 1);
    out[at] = out[at] * scale * args.norm.data[at] * gate;
  }
}

struct MixParams {
  Tensor stack;
  const float* query;
  Tensor out;
  float epsilon;
};

struct MixMemory {
  float products[kMaxMixWarps][kMaxDepths];
  float squares[kMaxMixWarps][kMaxDepths];
  float scores[kMaxDepths];
  float weights[kMaxDepths];
};

// A block for each row, with a thread for each depth at least.
TANDEM_KERNEL(kMaxMixWarps* kWarpLanes) MixKernel(MixParams p) {
  FollowEarlierKernels();
  MixMemory& shared = *Shared<MixMemory>();
  const int width = p.out.columns;
  const int depths = p.stack.rows / p.out.rows;
  const int own = ThreadIndex();
  for (int depth = 0; depth < depths; ++depth) {
    const float* v = RowOf(p.stack, depth * p.out.rows + BlockX());
    float product = 0;
    float squares = 0;
    for (int at = own; at < width; at += BlockThreads()) {
      product = fmaf(p.query[at], v[at], product);
      squares = fmaf(v[at], v[at], squares);
    }
    product = WarpReduce(product, Plus());
    squares = WarpReduce(squares, Plus());
    if (Lane() == 0) {
      shared.products[Warp()][depth] = product;
      shared.squares[Warp()][depth] = squares;
    }
  }
  SyncBlock();
  if (own < depths) {
    float product = 0;
    float squares = 0;
    for (int warp = 0; warp < BlockWarps(); ++warp) {
      product += shared.products[warp][own];
      squares += shared.squares[warp][own];
    }
    shared.scores[own] = product / sqrtf(squares / static_cast<float>(width) + p.epsilon);
  }
  SyncBlock();
  if (own < depths) {
    float largest = shared.scores[0];
    for (int depth = 1; depth < depths; ++depth) largest = Max(largest, shared.scores[depth]);
    shared.weights[own] = Exp(shared.scores[own] - largest);
  }
  SyncBlock();
  for (int at = own; at < width; at += BlockThreads()) {
    float sum = 0;
    float total = 0;
    for (int depth = 0; depth < depths; ++depth) {
      sum = fmaf(shared.weights[depth], RowOf(p.stack, depth * p.out.rows + BlockX())[at], sum);
      total += shared.weights[depth];
    }
    RowOf(p.out, BlockX())[at] = sum / total;
  }
}

struct ClearParams {
  float* out;
  size_t size;
};

TANDEM_KERNEL(kThreads) ClearKernel(ClearParams p) {
  FollowEarlierKernels();
  if (GlobalThread() < p.size) p.out[GlobalThread()] = 0;
}

class CudaRecurrentOps : public RecurrentOps {
 public:
  explicit CudaRecurrentOps(Context& context) : context_(context) {}

  size_t DeltaStateBytes(const DeltaShape& shape) const override {
    const size_t size = float32() ? sizeof(float) : sizeof(Half);
    return HistoryOffset(shape) + (size * (shape.taps - 1) * shape.channels() + 63) / 64 * 64;
  }

  // The history is read by the first kernel alone, and written by the second.
  void DeltaAttend(const DeltaArgs& args) override {
    const DeltaShape& shape = args.shape;
    const auto warp_for_each = [&](int vectors) {
      return LaunchShape{
          .x = args.scratch.rows, .y = DivideUp(vectors, kWarps), .threads = kThreads};
    };
    LaunchDependent(context_, float32() ? PrepareKernel<float> : PrepareKernel<Half>,
                    warp_for_each(2 * shape.key_heads + shape.value_heads), {args, context_.pass});
    LaunchDependent(context_, float32() ? RecurKernel<float> : RecurKernel<Half>,
                    {.x = context_.pass.range_count,
                     .y = shape.value_heads,
                     .z = Strips(shape),
                     .threads = kThreads,
                     .shared_bytes = kStagedRows * sizeof(Update)},
                    {args, context_.pass});
    if (args.out.data == nullptr) return;
    LaunchDependent(context_, GateKernel, warp_for_each(shape.value_heads), args);
  }

  void MixDepths(Tensor stack, Tensor query, float epsilon, Tensor out) override {
    const int warps =
        std::clamp(DivideUp(out.columns, 4 * kWarpLanes), kMaxDepths / kWarpLanes, kMaxMixWarps);
    LaunchDependent(
        context_, MixKernel,
        {.x = out.rows, .threads = warps * kWarpLanes, .shared_bytes = sizeof(MixMemory)},
        {stack, query.data, out, epsilon});
  }

  void Clear(Tensor out) override {
    LaunchDependent(context_, ClearKernel,
                    {.x = DivideUp(out.size(), kThreads), .threads = kThreads},
                    {out.data, out.size()});
  }

 private:
  bool float32() const { return context_.precision == Precision::kFloat32; }

  Context& context_;
};

}  // namespace

std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& context) {
  return std::make_shared<CudaRecurrentOps>(context);
}

}  // namespace tandem::cuda
