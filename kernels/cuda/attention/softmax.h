#pragma once

// The running softmax of flash attention. Top scores are in bits.

#include "kernels/cuda/device.h"

namespace tandem::cuda {

// The largest score among no keys. It is finite, so that merging nothing changes no bit.
inline constexpr float kNoTopScore = -1e30F;

// The factors that bring two partial softmaxes to the larger of their top scores.
struct SoftmaxMerge {
  TANDEM_DEVICE SoftmaxMerge(float& top, float other_top) {
    const float larger = fmaxf(top, other_top);
    own = Exp2(top - larger);
    other = Exp2(other_top - larger);
    top = larger;
  }
  TANDEM_DEVICE float operator()(float a, float b) const { return fmaf(b, other, a * own); }

  float own;
  float other;
};

// A lane shares two queries with three other lanes. This is value j of its query i, among result
// tiles of Mma,
TANDEM_DEVICE float& ValueOf(Floats* tiles, int i, int j) { return tiles[j / 2].at[2 * i + j % 2]; }
// and the key or the dimension that it stands for.
TANDEM_DEVICE int ColumnOfValue(int j) { return j / 2 * 8 + Lane() % 4 * 2 + j % 2; }

// The top score and the sum of weights of a lane's two queries.
struct Normalizer {
  // Turns a tile's scores into weights; `scale` turns a score into bits. The earlier sums must then
  // be multiplied by `shrink`. A tile that a query cannot see changes nothing.
  template <int kTiles>
  TANDEM_DEVICE void Weigh(Floats (&scores)[kTiles], float scale, float (&shrink)[2]) {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      float largest = ValueOf(scores, i, 0);
      TANDEM_UNROLL
      for (int j = 1; j < 2 * kTiles; ++j) largest = fmaxf(largest, ValueOf(scores, i, j));
      largest = WarpReduce<4>(largest, [](float a, float b) { return fmaxf(a, b); });
      const float new_top = fmaxf(top[i], largest * scale);
      shrink[i] = Exp2(top[i] - new_top);
      top[i] = new_top;
    }
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      weight[i] *= shrink[i];
      TANDEM_UNROLL
      for (int j = 0; j < 2 * kTiles; ++j) {
        ValueOf(scores, i, j) = Exp2(fmaf(ValueOf(scores, i, j), scale, -top[i]));
        weight[i] += ValueOf(scores, i, j);
      }
    }
  }

  float top[2] = {kNoTopScore, kNoTopScore};
  float weight[2] = {};
};

// A Normalizer, and the weighted sums of so many value dimensions.
template <int kValueDims>
struct Softmax : Normalizer {
  TANDEM_DEVICE void Shrink(const float (&shrink)[2]) {
    TANDEM_UNROLL
    for (int j = 0; j < kValueDims / 2; ++j) ValueOf(sums, j % 2, j / 2) *= shrink[j % 2];
  }

  // Takes in a segment, whose weights are still spread over four lanes. Merging into nothing gives
  // the segment itself.
  TANDEM_DEVICE void Merge(Softmax& segment) {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      const SoftmaxMerge merge(top[i], segment.top[i]);
      weight[i] = merge(weight[i], WarpReduce<4>(segment.weight[i], Plus()));
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 4; ++j) {
        ValueOf(sums, i, j) = merge(ValueOf(sums, i, j), ValueOf(segment.sums, i, j));
      }
    }
  }

  Floats sums[kValueDims / 8] = {};
};

// One plane of a tile's weights, as left operands: two result tiles side by side are laid out so.
template <int kTiles>
TANDEM_DEVICE void PackWeights(const Floats (&weights)[kTiles], int plane,
                               Words (&operands)[kTiles / 2]) {
  TANDEM_UNROLL
  for (int i = 0; i < 2 * kTiles; ++i) {
    const float* pair = weights[i / 2].at + i % 2 * 2;
    operands[i / 4].at[i % 4] = PackPlane(pair[0], pair[1], plane);
  }
}

}  // namespace tandem::cuda
