#include "kernels/cpu/row_ops.h"

#include "kernels/cpu/kv_layout.h"
#include "kernels/formats/float8.h"

#include "kernels/cpu/vector/activation-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {
namespace {

void AddRow(const float* addend, int count, float* sum) {
  for (int i = 0; i < count; i += kLanes) {
    const int left = count - i;
    StoreUpTo(hn::Add(LoadUpTo(sum + i, left), LoadUpTo(addend + i, left)), sum + i, left);
  }
}

void Rotate(const float* rotation, int half, float* head) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vector cosine = LoadUpTo(rotation + i, count);
    const Vector sine = LoadUpTo(rotation + half + i, count);
    const Vector x = LoadUpTo(head + i, count);
    const Vector y = LoadUpTo(head + half + i, count);
    StoreUpTo(hn::NegMulAdd(y, sine, hn::Mul(x, cosine)), head + i, count);
    StoreUpTo(hn::MulAdd(x, sine, hn::Mul(y, cosine)), head + half + i, count);
  }
}

// `to` is the head's part of the page, and `offset` the position within that.
template <class Element>
void StoreHead(const KvLayout& layout, const float* key, const float* value, int dim, int offset,
               Element* to) {
  Element* values = to + layout.key_elements + offset * layout.value_dim;
  if constexpr (std::is_same_v<Element, std::byte>) {
    auto* scales = reinterpret_cast<float*>(to + layout.scales_offset()) + offset;
    scales[0] = RoundToFloat8(key, dim, to + offset, kPageTokens);
    scales[kPageTokens] = RoundToFloat8(value, dim, values);
  } else {
    for (int i = 0; i < dim; i += kLanes) {
      HWY_ALIGN Element narrow[kLanes];
      StoreAs(LoadUpTo(key + i, dim - i), narrow);
      for (int lane = 0; lane < HWY_MIN(kLanes, dim - i); ++lane) {
        to[(i + lane) * kPageTokens + offset] = narrow[lane];
      }
      StoreAs(LoadUpTo(value + i, dim - i), values + i);
    }
  }
}

template <class Element>
void RotateAndStoreRow(const RotateArgs& args, int row) {
  const AttentionShape& shape = args.shape;
  const int dim = shape.head_dim;
  float* qkv = args.qkv.row(row);
  for (int head = 0; head < shape.heads + shape.kv_heads; ++head) {
    float* values = qkv + head * dim;
    const Tensor& norm = head < shape.heads ? args.norms.query : args.norms.key;
    if (norm.data != nullptr) Normalize(values, norm.data, dim, args.norms.epsilon, values);
    Rotate(args.rotation.row(row), args.rotation.columns / 2, values);
  }

  const auto [page, position] = args.places[row];
  if (args.norms.query_growth.ActsAt(position)) {
    const float factor = args.norms.query_growth.FactorAt(position);
    for (int i = 0; i < shape.heads * dim; ++i) qkv[i] *= factor;
  }

  const KvLayout layout(shape);
  const int offset = position % kPageTokens;
  for (int head = 0; head < shape.kv_heads; ++head) {
    float* key = qkv + (shape.heads + head) * dim;
    float* value = key + shape.kv_heads * dim;
    const float* norm = args.norms.value.data;
    if (norm != nullptr) Normalize(value, norm, dim, args.norms.epsilon, value);
    StoreHead(layout, key, value, dim, offset, layout.Keys<Element>(args.cache, page, head));
  }
}

}  // namespace

void AddForTarget(Tensor addend, Tensor sum, ThreadPool& pool) {
  pool.RunGrouped(sum.rows, kRowGrain,
                  [&](int row) HWY_ATTR { AddRow(addend.row(row), sum.columns, sum.row(row)); });
}

void RescaleForTarget(Tensor values, float factor, float bound, ThreadPool& pool) {
  pool.RunGrouped(values.rows, kRowGrain, [&](int row) HWY_ATTR {
    for (int i = 0; i < values.columns; i += kLanes) {
      const int count = values.columns - i;
      float* at = values.row(row) + i;
      StoreUpTo(Bounded(hn::Mul(LoadUpTo(at, count), Splat(factor)), bound), at, count);
    }
  });
}

void GateForTarget(const Activation& activation, Tensor gates, Tensor values, ThreadPool& pool) {
  pool.RunGrouped(values.rows, kRowGrain, [&](int row) HWY_ATTR {
    for (int i = 0; i < values.columns; i += kLanes) {
      const int count = values.columns - i;
      float* at = values.row(row) + i;
      const Vector gate = LoadUpTo(gates.row(row) + i, count);
      StoreUpTo(Activate(activation, gate, LoadUpTo(at, count)), at, count);
    }
  });
}

void NormalizeForTarget(Tensor in, Tensor weight, float epsilon, Tensor out, ThreadPool& pool) {
  pool.RunGrouped(in.rows, kRowGrain, [&](int row) HWY_ATTR {
    Normalize(in.row(row), weight.data, in.columns, epsilon, out.row(row));
  });
}

void AddAndNormalizeForTarget(Tensor addend, Tensor sum, Tensor weight, float epsilon, Tensor out,
                              ThreadPool& pool) {
  pool.RunGrouped(sum.rows, kRowGrain, [&](int row) HWY_ATTR {
    AddRow(addend.row(row), sum.columns, sum.row(row));
    Normalize(sum.row(row), weight.data, sum.columns, epsilon, out.row(row));
  });
}

void RotateForTarget(const RotateArgs& args, ThreadPool& pool) {
  auto* rotate = RotateAndStoreRow<hwy::bfloat16_t>;
  if (args.precision == Precision::kFloat32) rotate = RotateAndStoreRow<float>;
  if (args.shape.fp8_cache) rotate = RotateAndStoreRow<std::byte>;
  pool.RunGrouped(args.qkv.rows, kRowGrain / 4, [&](int row) { rotate(args, row); });
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(AddForTarget);
HWY_EXPORT(RescaleForTarget);
HWY_EXPORT(GateForTarget);
HWY_EXPORT(NormalizeForTarget);
HWY_EXPORT(AddAndNormalizeForTarget);
HWY_EXPORT(RotateForTarget);

void AddRows(Tensor addend, Tensor sum, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(AddForTarget)(addend, sum, pool);
}

void RescaleRows(Tensor values, float factor, float bound, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(RescaleForTarget)(values, factor, bound, pool);
}

void ActivateRows(const Activation& activation, Tensor gates, Tensor values, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(GateForTarget)(activation, gates, values, pool);
}

void NormalizeRows(Tensor in, Tensor weight, float epsilon, Tensor out, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(NormalizeForTarget)(in, weight, epsilon, out, pool);
}

void AddAndNormalizeRows(Tensor addend, Tensor sum, Tensor weight, float epsilon, Tensor out,
                         ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(AddAndNormalizeForTarget)(addend, sum, weight, epsilon, out, pool);
}

void RotateAndStoreRows(const RotateArgs& args, ThreadPool& pool) {
  HWY_DYNAMIC_DISPATCH(RotateForTarget)(args, pool);
}

}  // namespace tandem::cpu
#endif
