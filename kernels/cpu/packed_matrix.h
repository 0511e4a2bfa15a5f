#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cpu/arena.h"
#include "kernels/tensor.h"

namespace tandem::cpu {

// Columns are padded with zeros to a multiple of this.
inline constexpr int kMatrixBlock = 32;

// And rows to a multiple of this. Narrow weights need more sums in flight to keep up with memory.
constexpr int RowBlock(bool quantized) { return quantized ? 2 * kMatrixBlock : kMatrixBlock; }

// Int8 codes are stored with this added: the fastest instruction takes its weights unsigned.
inline constexpr int kInt8Offset = 128;

// Weights laid out so that vector lanes run across output features. Each output is then summed by
// one lane, in the order of the columns, however many rows or threads a product has.
//
// A panel holds two vectors of features: [columns / run, 2 * lanes, run]. The run is 1, but 2 in
// bfloat16, 4 in int8 and 8 in MXFP4, which widen by shifts. In a quantised type, each group
// of columns follows its [2 * lanes] scales, so that a product reads straight through memory. In a
// gated matrix the first vector holds gates and the second their values.
class PackedMatrix : public Matrix {
 public:
  static absl::StatusOr<std::unique_ptr<PackedMatrix>> Create(const MatrixShape& shape, int lanes,
                                                              Arena& arena);

  int padded_columns() const { return padded_columns_; }
  int panels() const { return panels_; }  // Of each matrix of the stack.
  size_t panel_bytes() const { return panel_bytes_; }
  std::byte* panel(int matrix, int index) const {
    return buffer_->data() + (static_cast<size_t>(matrix) * panels_ + index) * panel_bytes_;
  }

  // `values` are as Backend::WriteRows takes them. Different rows may be written at once.
  void WriteRow(int row, const std::byte* values);
  void ReadRow(int row, float* values) const;

 private:
  PackedMatrix(const MatrixShape& shape, int lanes);

  // Calls move(packed, offset, size) for each piece of a row: its place here, its offset in the
  // row as Backend::WriteRows takes it, and its size, which is mostly a compile-time constant.
  template <size_t kRunBytes, class Move>
  void ForEachPiece(int row, Move move) const;
  template <class Move>
  void ForEachPiece(int row, Move move) const;

  int lanes_;
  int padded_columns_;
  int panels_;
  size_t panel_bytes_;
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace tandem::cpu
