#include "kernels/ops/delta_attention.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/cpu/context.h"

#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

constexpr int kStripVectors = 4;
constexpr int kTaskChannels = 512;

// A slot holds each head's matrix and then the history. A matrix lies in strips of columns, each
// [key_dim, its width], which stay in the first cache while they are read twice. The history is
// [taps - 1, channels], with position p in row p % (taps - 1). Widths are padded to whole vectors.
struct StateLayout {
  explicit StateLayout(const DeltaShape& shape)
      : matrix_values(shape.key_dim * hwy::RoundUpTo(shape.value_dim, 16)),
        history_offset(sizeof(float) * matrix_values * shape.value_heads),
        history_width(hwy::RoundUpTo(shape.channels(), 32)) {}

  int matrix_values;
  size_t history_offset;
  int history_width;
};

std::byte* SlotOf(const DeltaArgs& args, const RowRange& range) {
  return args.state.data + range.slot * args.state.slot_stride;
}

HWY_INLINE Vector Logistic(Vector x) {
  return hn::Div(Splat(1), hn::Add(Splat(1), Exp(hn::Neg(x))));
}

// max(x, 0) + ln(1 + t) for t = exp(-|x|), by the series of 2 atanh(t / (2 + t)).
HWY_INLINE Vector SmoothMax(Vector x) {
  const Vector t = Exp(hn::Neg(hn::Abs(x)));
  const Vector s = hn::Div(t, hn::Add(Splat(2), t));
  Vector sum = hn::Zero(kFloats);
  TANDEM_UNROLL
  for (int k = 15; k >= 1; k -= 2) sum = hn::MulAdd(sum, hn::Mul(s, s), Splat(2.0F / k));
  return hn::MulAdd(s, sum, hn::ZeroIfNegative(x));
}

// Writes q, k and v of channels [first, first + kTaskChannels) to the scratch.
template <class Element>
void Convolve(const DeltaArgs& args, const RowRange& range, int first) {
  const StateLayout layout(args.shape);
  const int past = args.shape.taps - 1;
  const int count = std::min(kTaskChannels, args.shape.channels() - first);
  const int padded = hwy::RoundUpTo(count, kLanes);
  Element* history =
      reinterpret_cast<Element*>(SlotOf(args, range) + layout.history_offset) + first;
  const auto kept = [&](int position) { return history + position % past * layout.history_width; };

  // Oldest first.
  HWY_ALIGN Element storage[kMaxConvolutionTaps][kTaskChannels];
  std::array<Element*, kMaxConvolutionTaps> window = {};
  for (int tap = 0; tap <= past; ++tap) window[tap] = storage[tap];
  for (int tap = 0; tap < past; ++tap) {
    const int position = range.first_position - past + tap;
    if (position < 0) {
      hwy::ZeroBytes(window[tap], padded * sizeof(Element));
    } else {
      std::copy_n(kept(position), padded, window[tap]);
    }
  }
  for (int row = 0; row < range.rows; ++row) {
    const float* in = args.qkv.row(range.first_row + row) + first;
    float* out = args.scratch.row(range.first_row + row) + first;
    for (int i = 0; i < count; i += kLanes) {
      StoreAs(LoadUpTo(in + i, count - i), window[past] + i);
      Vector sum = hn::Zero(kFloats);
      for (int tap = 0; tap <= past; ++tap) {
        const Vector weight = LoadUpTo(args.convolution.row(tap) + first + i, count - i);
        sum = hn::MulAdd(weight, Widen(window[tap] + i), sum);
      }
      StoreUpTo(hn::Mul(sum, Logistic(sum)), out + i, count - i);
    }
    const int later_rows = range.rows - range.held_rows - 1 - row;
    if (later_rows >= 0 && later_rows < past) {
      std::copy_n(window[past], padded, kept(range.first_position + row));
    }
    std::rotate(window.begin(), window.begin() + 1, window.begin() + past + 1);
  }
}

// What one position does to one head's matrix.
struct Update {
  HWY_ALIGN float query[kMaxDeltaHeadDim];
  HWY_ALIGN float key[kMaxDeltaHeadDim];
  HWY_ALIGN float decay[kMaxDeltaHeadDim];
  HWY_ALIGN float value[kMaxDeltaHeadDim];
  float strength;
};

void Prepare(const DeltaArgs& args, int row, int head, Update& update) {
  const DeltaShape& shape = args.shape;
  const int dim = shape.key_dim;
  const float* query = args.scratch.row(row) + head / (shape.value_heads / shape.key_heads) * dim;
  const float* key = query + shape.key_columns();
  const float* value = args.scratch.row(row) + 2 * shape.key_columns() + head * shape.value_dim;
  const Vector query_scale =
      Splat(1 / std::sqrt((DotProduct(query, query, dim) + kUnitLengthEpsilon) * dim));
  const Vector key_scale = Splat(1 / std::sqrt(DotProduct(key, key, dim) + kUnitLengthEpsilon));
  const Vector rate = Splat(args.decay_rate.data[head]);
  for (int i = 0; i < dim; i += kLanes) {
    hn::Store(hn::Mul(LoadUpTo(query + i, dim - i), query_scale), kFloats, update.query + i);
    hn::Store(hn::Mul(LoadUpTo(key + i, dim - i), key_scale), kFloats, update.key + i);
    const auto read = [&](const float* from) HWY_ATTR {
      return shape.decay_by_channel ? LoadUpTo(from + head * dim + i, dim - i) : Splat(from[head]);
    };
    const Vector z = hn::Add(read(args.decay.row(row)), read(args.decay_bias.data));
    const Vector g = args.lower_bound < 0
                         ? hn::Mul(Splat(args.lower_bound), Logistic(hn::Mul(rate, z)))
                         : hn::Neg(hn::Mul(rate, SmoothMax(z)));
    hn::Store(Exp(g), kFloats, update.decay + i);
  }
  for (int j = 0; j < shape.value_dim; j += kLanes) {
    hn::Store(LoadUpTo(value + j, shape.value_dim - j), kFloats, update.value + j);
  }
  update.strength = hn::GetLane(Logistic(Splat(args.strength.row(row)[head])));
}

// Lanes run across columns, which do not meet, and sums walk the keys in order. `to` may be `from`.
template <int kVectors>
HWY_INLINE void UpdateStrip(const Update& update, int key_dim, int column, const float* from,
                            float* to, float* read) {
  from += column * key_dim;
  to += column * key_dim;
  Vector sums[kVectors];
  Vector changes[kVectors];
  TANDEM_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = hn::Zero(kFloats);
  for (int i = 0; i < key_dim; ++i) {
    const Vector decayed_key = Splat(update.key[i] * update.decay[i]);
    TANDEM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = hn::MulAdd(Widen(from + (i * kVectors + v) * kLanes), decayed_key, sums[v]);
    }
  }
  TANDEM_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const Vector error = hn::Sub(Widen(update.value + column + v * kLanes), sums[v]);
    changes[v] = hn::Mul(Splat(update.strength), error);
    sums[v] = hn::Zero(kFloats);
  }
  for (int i = 0; i < key_dim; ++i) {
    const Vector decay = Splat(update.decay[i]);
    const Vector key = Splat(update.key[i]);
    const Vector query = Splat(update.query[i]);
    TANDEM_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = (i * kVectors + v) * kLanes;
      // The next strip, which in a decode step comes from memory.
      hwy::Prefetch(from + key_dim * kVectors * kLanes + at);
      const Vector entry = hn::MulAdd(key, changes[v], hn::Mul(Widen(from + at), decay));
      hn::StoreU(entry, kFloats, to + at);
      sums[v] = hn::MulAdd(entry, query, sums[v]);
    }
  }
  TANDEM_UNROLL
  for (int v = 0; v < kVectors; ++v) hn::StoreU(sums[v], kFloats, read + column + v * kLanes);
}

void NormalizeAndGate(const DeltaArgs& args, int row, int head, float* read) {
  const int dim = args.shape.value_dim;
  Normalize(read, args.norm.data, dim, args.epsilon, read);
  for (int j = 0; j < dim; j += kLanes) {
    const Vector z = LoadUpTo(args.gate.row(row) + head * dim + j, dim - j);
    const Vector gate = args.silu_gate ? hn::Mul(z, Logistic(z)) : Logistic(z);
    StoreUpTo(hn::Mul(Widen(read + j), gate), args.out.row(row) + head * dim + j, dim - j);
  }
}

void Recur(const DeltaArgs& args, const RowRange& range, int head) {
  const DeltaShape& shape = args.shape;
  const int values = StateLayout(shape).matrix_values;
  HWY_ALIGN float held[kMaxDeltaHeadDim * kMaxDeltaHeadDim];  // The matrix, from held rows on.
  HWY_ALIGN float read[kMaxDeltaHeadDim];
  Update update;
  float* from = reinterpret_cast<float*>(SlotOf(args, range)) + head * values;
  if (range.first_position == 0) std::fill_n(from, values, 0.0F);
  for (int row = 0; row < range.rows; ++row) {
    float* to = row < range.rows - range.held_rows ? from : held;
    Prepare(args, range.first_row + row, head, update);
    int column = 0;
    for (; column + kStripVectors * kLanes <= shape.value_dim; column += kStripVectors * kLanes) {
      UpdateStrip<kStripVectors>(update, shape.key_dim, column, from, to, read);
    }
    for (; column < shape.value_dim; column += kLanes) {
      UpdateStrip<1>(update, shape.key_dim, column, from, to, read);
    }
    from = to;
    if (args.out.data != nullptr) NormalizeAndGate(args, range.first_row + row, head, read);
  }
}

void MixRow(Tensor stack, Tensor query, float epsilon, Tensor out, int row) {
  const int width = out.columns;
  const int depths = stack.rows / out.rows;
  std::array<float, kMaxDepths> weights = {};
  for (int depth = 0; depth < depths; ++depth) {
    const float* v = stack.row(depth * out.rows + row);
    weights[depth] =
        DotProduct(query.data, v, width) / std::sqrt(DotProduct(v, v, width) / width + epsilon);
  }
  const float largest = *std::max_element(weights.begin(), weights.begin() + depths);
  float total = 0;
  for (int depth = 0; depth < depths; ++depth) {
    weights[depth] = portable::ExpFloat(weights[depth] - largest);
    total += weights[depth];
  }
  for (int i = 0; i < width; i += kLanes) {
    Vector sum = hn::Zero(kFloats);
    for (int depth = 0; depth < depths; ++depth) {
      const Vector v = LoadUpTo(stack.row(depth * out.rows + row) + i, width - i);
      sum = hn::MulAdd(Splat(weights[depth]), v, sum);
    }
    StoreUpTo(hn::Div(sum, Splat(total)), out.row(row) + i, width - i);
  }
}

}  // namespace

size_t DeltaBytesForTarget(const DeltaShape& shape, Precision precision) {
  const StateLayout layout(shape);
  const size_t size = precision == Precision::kFloat32 ? sizeof(float) : sizeof(hwy::bfloat16_t);
  return layout.history_offset + size * (shape.taps - 1) * layout.history_width;
}

void DeltaAttendForTarget(const DeltaArgs& args, const Context& context) {
  const int ranges = context.ranges.size();
  const auto convolve =
      context.precision == Precision::kFloat32 ? Convolve<float> : Convolve<hwy::bfloat16_t>;
  // Ranges vary fastest, so that each thread's share has its part of the long ones.
  context.pool.Run(ranges * hwy::DivCeil(args.shape.channels(), kTaskChannels), [&](int task) {
    convolve(args, context.ranges[task % ranges], task / ranges * kTaskChannels);
  });
  context.pool.Run(ranges * args.shape.value_heads,
                   [&](int task) { Recur(args, context.ranges[task % ranges], task / ranges); });
}

void MixDepthsForTarget(Tensor stack, Tensor query, float epsilon, Tensor out, ThreadPool& pool) {
  pool.RunGrouped(out.rows, kRowGrain / 4,
                  [&](int row) { MixRow(stack, query, epsilon, out, row); });
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(DeltaBytesForTarget);
HWY_EXPORT(DeltaAttendForTarget);
HWY_EXPORT(MixDepthsForTarget);

namespace {

class CpuRecurrentOps : public RecurrentOps {
 public:
  explicit CpuRecurrentOps(Context& context) : context_(context) {}

  size_t DeltaStateBytes(const DeltaShape& shape) const override {
    return HWY_DYNAMIC_DISPATCH(DeltaBytesForTarget)(shape, context_.precision);
  }

  void DeltaAttend(const DeltaArgs& args) override {
    HWY_DYNAMIC_DISPATCH(DeltaAttendForTarget)(args, context_);
  }

  void MixDepths(Tensor stack, Tensor query, float epsilon, Tensor out) override {
    HWY_DYNAMIC_DISPATCH(MixDepthsForTarget)(stack, query, epsilon, out, context_.pool);
  }

  void Clear(Tensor out) override { std::fill_n(out.data, out.size(), 0.0F); }

 private:
  Context& context_;
};

}  // namespace

std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& context) {
  return std::make_shared<CpuRecurrentOps>(context);
}

}  // namespace tandem::cpu
#endif
