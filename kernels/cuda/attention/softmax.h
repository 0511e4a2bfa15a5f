#pragma once

// The running softmax of flash attention. Scores are in bits.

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

// Of the two queries that a lane shares with three others.
template <int kValueDims>
struct Softmax {
  // Value j of the lane's query i, among result tiles of Mma.
  TANDEM_DEVICE static float& At(Floats* tiles, int i, int j) {
    return tiles[j / 2].at[2 * i + j % 2];
  }
  // The key or the dimension that value j stands for.
  TANDEM_DEVICE static int ColumnOf(int j) { return j / 2 * 8 + Lane() % 4 * 2 + j % 2; }

  // Turns a tile's scores into weights. A tile that a query cannot see changes nothing.
  template <int kTiles>
  TANDEM_DEVICE void Weigh(Floats (&scores)[kTiles]) {
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      float new_top = top[i];
      TANDEM_UNROLL
      for (int j = 0; j < 2 * kTiles; ++j) new_top = fmaxf(new_top, At(scores, i, j));
      new_top = WarpReduce<4>(new_top, Larger());
      const float shrink = Exp2(top[i] - new_top);
      top[i] = new_top;
      weight[i] *= shrink;
      TANDEM_UNROLL
      for (int j = 0; j < kValueDims / 4; ++j) At(sums, i, j) *= shrink;
      TANDEM_UNROLL
      for (int j = 0; j < 2 * kTiles; ++j) {
        At(scores, i, j) = Exp2(At(scores, i, j) - new_top);
        weight[i] += At(scores, i, j);
      }
    }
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
        At(sums, i, j) = merge(At(sums, i, j), At(segment.sums, i, j));
      }
    }
  }

  float top[2] = {kNoTopScore, kNoTopScore};
  float weight[2] = {};
  Floats sums[kValueDims / 8] = {};
};

}  // namespace tandem::cuda
