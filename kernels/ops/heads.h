#pragma once

// Norms, rotations and gates that work on each head of a row, for any kind of attention.

#include <cstddef>

#include "kernels/tensor.h"
#include "proto/sampling/host_device.h"

namespace tandem {

// Columns [first, first + width) of each of the `count` equal runs of a tensor's columns.
struct Heads {
  Tensor tensor;
  int count = 1;
  int first = 0;
  int width = 0;

  static Heads Of(Tensor tensor, int count = 1) {
    return {tensor, count, 0, tensor.columns / count};
  }
  Heads Columns(int from, int columns) const { return {tensor, count, first + from, columns}; }

  TANDEM_HOST_DEVICE int FirstColumn(int head) const {
    return head * (tensor.columns / count) + first;
  }
  TANDEM_HOST_DEVICE float* at(int row, int head) const {
    return tensor.data + static_cast<size_t>(row) * tensor.columns + FirstColumn(head);
  }
};

// Which two of `width` values turn together, by the angle of index i.
enum class Pairing {
  kAdjacent,  // 2i and 2i + 1
  kHalves,    // i and i + width / 2
};

// Turns one of a head's `half` pairs by a row of a rotation, or copies it if that is null.
TANDEM_HOST_DEVICE inline void RotatePair(const float* in, const float* rotation, Pairing pairing,
                                          int half, int pair, float* out) {
  const int first = pairing == Pairing::kAdjacent ? 2 * pair : pair;
  const int second = first + (pairing == Pairing::kAdjacent ? 1 : half);
  const float x = in[first];
  const float y = in[second];
  out[first] = rotation == nullptr ? x : x * rotation[pair] - y * rotation[half + pair];
  out[second] = rotation == nullptr ? y : y * rotation[pair] + x * rotation[half + pair];
}

class HeadOps {
 public:
  virtual ~HeadOps() = default;

  // out = in / sqrt(mean(in^2) + epsilon) * weight for each head; an empty `weight` is ones. With a
  // `bias` it is a layer norm: the mean is removed first and the bias is added last. `out` may be
  // `in`.
  virtual void Normalize(Heads in, Tensor weight, Tensor bias, float epsilon, Heads out) = 0;
  // Turns each head, of an even width, by `rotation`, which is [rows, width]: cosines, then sines.
  // An empty one copies. `out` may be `in`.
  virtual void Rotate(Heads in, Tensor rotation, Pairing pairing, Heads out) = 0;
  // values *= sigmoid(gates)
  virtual void Gate(Heads gates, Heads values) = 0;
};

}  // namespace tandem
