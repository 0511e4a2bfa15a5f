#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cpu/arena.h"
#include "kernels/tensor.h"

namespace tandem::cpu {

// Rows and columns are padded with zeros to a multiple of this.
inline constexpr int kMatrixBlock = 32;

// Weights laid out so that vector lanes run across output features. Each output is then summed by
// one lane, in the order of the columns, however many rows or threads a product has.
//
// A panel holds two vectors of features: [columns, 2 * lanes]. In bfloat16 it is
// [columns / 2, 2 * lanes, 2], which suits the dot-product instruction and widens by shift and
// mask. In a gated matrix the first vector holds gates and the second their values.
class PackedMatrix : public Matrix {
 public:
  static absl::StatusOr<std::unique_ptr<PackedMatrix>> Create(const MatrixShape& shape, int lanes,
                                                              Arena& arena);

  int padded_columns() const { return padded_columns_; }
  int panels() const { return panels_; }
  size_t panel_bytes() const { return SizeOf(shape().type) * padded_columns_ * 2 * lanes_; }
  std::byte* panel(int index) const { return buffer_->data() + index * panel_bytes(); }

  // `values` are of the matrix's type. Different rows may be written at once.
  void WriteRow(int row, const std::byte* values);
  void ReadRow(int row, float* values) const;

 private:
  PackedMatrix(const MatrixShape& shape, int lanes);

  // Columns that lie side by side in one lane.
  int run() const { return shape().type == DType::kBFloat16 ? 2 : 1; }
  std::byte* RowStart(int row) const;

  int lanes_;
  int padded_columns_;
  int panels_;
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace tandem::cpu
