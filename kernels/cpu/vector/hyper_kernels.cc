#include "kernels/cpu/hyper_kernels.h"

#include "kernels/ops/hyper_connections.h"

#include "kernels/cpu/vector/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

float SumOfSquaresForTarget(const float* values, int count) {
  return DotProduct(values, values, count);
}

void CollapseRowForTarget(const float* pre, const float* streams, int count, int width,
                          float* out) {
  for (int at = 0; at < width; at += kLanes) {
    Vector sum = hn::Zero(kFloats);
    for (int i = 0; i < count; ++i) {
      sum = hn::MulAdd(Splat(pre[i]), LoadUpTo(streams + i * width + at, width - at), sum);
    }
    StoreUpTo(sum, out + at, width - at);
  }
}

void ExpandRowForTarget(const float* y, const float* routes, int count, int width, float* streams) {
  const float* matrix = routes + count;
  for (int at = 0; at < width; at += kLanes) {
    const int left = width - at;
    const Vector output = LoadUpTo(y + at, left);
    Vector before[kMaxStreams];
    for (int i = 0; i < count; ++i) before[i] = LoadUpTo(streams + i * width + at, left);
    for (int j = 0; j < count; ++j) {
      Vector sum = hn::Mul(Splat(routes[j]), output);
      for (int i = 0; i < count; ++i)
        sum = hn::MulAdd(Splat(matrix[i * count + j]), before[i], sum);
      StoreUpTo(sum, streams + j * width + at, left);
    }
  }
}

void PoolRowForTarget(std::span<const PooledToken> tokens, int width, float* out) {
  for (int at = 0; at < width; at += kLanes) {
    const int left = width - at;
    const auto gate = [&](const PooledToken& token) HWY_ATTR {
      return hn::Add(LoadUpTo(token.gates + at, left), LoadUpTo(token.gate_bias + at, left));
    };
    Vector largest = gate(tokens[0]);
    for (const PooledToken& token : tokens) largest = hn::Max(largest, gate(token));
    Vector weights = hn::Zero(kFloats);
    Vector sum = hn::Zero(kFloats);
    for (const PooledToken& token : tokens) {
      const Vector weight = Exp(hn::Sub(gate(token), largest));
      weights = hn::Add(weights, weight);
      sum = hn::MulAdd(weight, LoadUpTo(token.values + at, left), sum);
    }
    StoreUpTo(hn::Div(sum, weights), out + at, left);
  }
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::cpu {

HWY_EXPORT(SumOfSquaresForTarget);
HWY_EXPORT(CollapseRowForTarget);
HWY_EXPORT(ExpandRowForTarget);
HWY_EXPORT(PoolRowForTarget);

float SumOfSquares(const float* values, int count) {
  return HWY_DYNAMIC_DISPATCH(SumOfSquaresForTarget)(values, count);
}

void CollapseRow(const float* pre, const float* streams, int count, int width, float* out) {
  HWY_DYNAMIC_DISPATCH(CollapseRowForTarget)(pre, streams, count, width, out);
}

void ExpandRow(const float* y, const float* routes, int count, int width, float* streams) {
  HWY_DYNAMIC_DISPATCH(ExpandRowForTarget)(y, routes, count, width, streams);
}

void PoolRow(std::span<const PooledToken> tokens, int width, float* out) {
  HWY_DYNAMIC_DISPATCH(PoolRowForTarget)(tokens, width, out);
}

}  // namespace tandem::cpu
#endif
