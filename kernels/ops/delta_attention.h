#pragma once

// Delta attention, whose state does not grow with the sequence, and Kimi K3's attention over depth.

#include <cstddef>

#include "kernels/paged_cache.h"
#include "kernels/tensor.h"
#include "proto/sampling/host_device.h"

namespace tandem {

inline constexpr int kMaxDeltaHeadDim = 128;
inline constexpr int kMaxConvolutionTaps = 8;
inline constexpr int kMaxDepths = 64;
// Added to the sum of squares of a query or key.
inline constexpr float kUnitLengthEpsilon = 1e-6F;

struct DeltaShape {
  int key_heads = 0;    // Divides value_heads; consecutive value heads share one.
  int value_heads = 0;  // Each carries a [key_dim, value_dim] matrix.
  int key_dim = 0;
  int value_dim = 0;
  int taps = 0;                   // Of the convolution; at least 2.
  bool decay_by_channel = false;  // Each key channel has its own decay, not just each head.

  TANDEM_HOST_DEVICE int key_columns() const { return key_heads * key_dim; }
  TANDEM_HOST_DEVICE int value_columns() const { return value_heads * value_dim; }
  // All queries, then all keys, then all values.
  TANDEM_HOST_DEVICE int channels() const { return 2 * key_columns() + value_columns(); }
  TANDEM_HOST_DEVICE int decay_columns() const {
    return value_heads * (decay_by_channel ? key_dim : 1);
  }
  TANDEM_HOST_DEVICE int scratch_columns() const { return channels() + value_heads * key_dim; }
};

// The columns of a tensor from `first` on.
struct ColumnsFrom {
  Tensor tensor;
  int first = 0;

  TANDEM_HOST_DEVICE const float* row(int index) const {
    return tensor.data + static_cast<size_t>(index) * tensor.columns + first;
  }
};

// For each row, in the order of its sequence, and for each value head with its matrix S:
//
//   q, k, v = silu(sum over j of convolution[j] * qkv[position - (taps - 1) + j])
//   k = k / |k|,  q = q / |q| / sqrt(key_dim),  z = decay + decay_bias
//   g = lower_bound * sigmoid(decay_rate * z) if there is a bound, or -decay_rate * softplus(z)
//   S = diag(exp g) S
//   S = S + k (sigmoid(strength) * (v - S^T k))^T
//   out = rms_norm(S^T q) * (sigmoid(gate) or silu(gate))
//
// Before position 0, qkv and S are zero. S is always float32; in bfloat16, qkv is rounded first.
struct DeltaArgs {
  DeltaShape shape;
  ColumnsFrom qkv;       // channels() wide
  ColumnsFrom decay;     // decay_columns() wide
  ColumnsFrom strength;  // value_heads wide
  ColumnsFrom gate;      // value_columns() wide

  Tensor convolution;  // [taps, channels()]
  Tensor decay_bias;   // [1, decay_columns()]
  Tensor decay_rate;   // [1, value_heads]
  Tensor norm;         // [1, value_dim]
  float epsilon = 0;
  float lower_bound = 0;  // Negative, or 0 for none.
  bool silu_gate = false;

  SlotView state;  // DeltaStateBytes(shape) of each slot, in the backend's own layout.
  Tensor scratch;  // [rows, scratch_columns()]
  Tensor out;      // [rows, value_columns()]. If it is empty, only the state is advanced.
};

class RecurrentOps {
 public:
  virtual ~RecurrentOps() = default;

  // A multiple of 64.
  virtual size_t DeltaStateBytes(const DeltaShape& shape) const = 0;
  // Works on the rows of the pass, one position after another however many a range has.
  virtual void DeltaAttend(const DeltaArgs& args) = 0;

  // `stack` is up to kMaxDepths tensors of the shape of `out`, one after another. Each row of `out`
  // is the sum of its vectors v, weighted by the softmax of (query . v) / sqrt(mean(v^2) +
  // epsilon).
  virtual void MixDepths(Tensor stack, Tensor query, float epsilon, Tensor out) = 0;
  // out = 0
  virtual void Clear(Tensor out) = 0;
};

}  // namespace tandem
