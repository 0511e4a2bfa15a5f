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

  // The tile holds the first kTileRows of `rows`, or as many as there are.
  TANDEM_DEVICE void Write(RowSpan rows, const Floats& sums) const {
    if (feature_ >= p_.weights.outputs) return;
    TANDEM_UNROLL
    for (int i = 0; i < 2; ++i) {
      int row = rows.first + own_row_ + i;
      if (row >= rows.end) continue;
      if (p_.grouped()) row = p_.grouping.order[p_.first_choice + row];
      float first = sums.at[i] + biases_[0];
      const float second = sums.at[2 + i] + biases_[1];
      if (p_.weights.gated) first = Activate(p_.weights.activation, first, second);
      Put(first, p_.out, row, column_);
      if (has_second_output()) Put(second, p_.out, row, column_ + 8);
    }
  }

 private:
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
