#pragma once

// The end of every product, a library's too: the bias, the activation and the store.

#include "kernels/cuda/activation.h"
#include "kernels/cuda/products/product.h"

namespace tandem::cuda {

// Writes one lane's share of the result tiles of 16 stored rows of a matrix. Weights are the left
// operand, so a lone row wastes the least, and a tile is [kTileFeatures, kTileRows]: the lane has
// features lane / 4 and lane / 4 + 8 of rows 2 * (lane % 4) and the next.
class TileWriter {
 public:
  TANDEM_DEVICE TileWriter(const Product& product, int matrix, int first_stored_row, int lane)
      : p_(product),
        feature_(first_stored_row / (product.weights.gated ? 2 : 1) + lane / 4),
        column_((product.grouped() ? 0 : matrix * product.weights.outputs) + feature_),
        own_row_(lane % 4 * 2) {
    if (p_.bias == nullptr || feature_ >= p_.weights.outputs) return;
    const float* bias =
        p_.bias + matrix * p_.weights.outputs * (p_.weights.gated ? 2 : 1) + feature_;
    biases_[0] = bias[0];
    if (p_.weights.gated) biases_[1] = bias[p_.weights.outputs];
    if (has_second_output()) biases_[1] = bias[8];
  }

  // The tiles hold the first of `rows`, or as many as there are. A tensor core waits while its sums
  // are written, so the two usual cases have code without choices.
  template <int kTiles>
  TANDEM_DEVICE void Write(RowSpan rows, const Floats (&sums)[kTiles]) const {
    if (feature_ >= p_.weights.outputs) return;
    if (!p_.weights.gated && !p_.out.operand) {
      const bool has_second = has_second_output();
      ForEachRow(rows, sums, [&](int row, float first, float second) {
        float* to = RowOf(p_.out, row) + column_;
        to[0] = first;
        if (has_second) to[8] = second;
      });
    } else if (p_.weights.gated && p_.out.operand && IsSilu(p_.weights.activation)) {
      ForEachRow(rows, sums, [&](int row, float gate, float value) {
        Put(Activate({}, gate, value), reinterpret_cast<Half*>(RowOf(p_.out, row)) + column_);
      });
    } else {
      ForEachRow(rows, sums, [&](int row, float first, float second) {
        if (p_.weights.gated) first = Activate(p_.weights.activation, first, second);
        Put(first, p_.out, row, column_);
        if (has_second_output()) Put(second, p_.out, row, column_ + 8);
      });
    }
  }

 private:
  // Calls write(row of `out`, sum, sum of the feature 8 further on), with the biases added.
  template <int kTiles, class WriteRow>
  TANDEM_DEVICE void ForEachRow(RowSpan rows, const Floats (&sums)[kTiles], WriteRow write) const {
    constexpr int kBatch = Min(2 * kTiles, 8);  // Rows that are looked up before any is written.
    TANDEM_UNROLL
    for (int first = 0; first < 2 * kTiles; first += kBatch) {
      int places[kBatch];
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const int row = rows.first + own_row_ + (first + i) / 2 * kTileRows + i % 2;
        places[i] = row < rows.end ? row : -1;
        if (p_.grouped() && row < rows.end) places[i] = p_.grouping.order[p_.first_choice + row];
      }
      TANDEM_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const float* own = sums[(first + i) / 2].at + i % 2;
        if (places[i] >= 0) write(places[i], own[0] + biases_[0], own[2] + biases_[1]);
      }
    }
  }

  TANDEM_DEVICE bool has_second_output() const {
    return !p_.weights.gated && feature_ + 8 < p_.weights.outputs;
  }

  const Product& p_;
  const int feature_;
  const int column_;
  const int own_row_;
  float biases_[2] = {};
};

}  // namespace tandem::cuda
