#pragma once

// One row of each of the vectorised hyper operations.

#include <span>

namespace tandem::cpu {

float SumOfSquares(const float* values, int count);

// out = sum over i of pre[i] * streams[i], with `streams` as [count, width]. `out` may be one of
// them. A mixture of experts sums its results with this too.
void CollapseRow(const float* pre, const float* streams, int count, int width, float* out);
void ExpandRow(const float* y, const float* routes, int count, int width, float* streams);

// What one token gives to an entry, each as wide as the entry.
struct PooledToken {
  const float* values;
  const float* gates;
  const float* gate_bias;
};
void PoolRow(std::span<const PooledToken> tokens, int width, float* out);

}  // namespace tandem::cpu
