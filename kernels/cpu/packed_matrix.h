#pragma once

#include <algorithm>
#include <array>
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

// With integer levels: the columns whose inputs are rounded under one scale, and summed exactly.
inline int InputGroupColumns(const MatrixShape& shape) {
  return std::min(shape.scale_columns, TraitsOf(shape.type).bits == 8 ? 64 : kMatrixBlock);
}

// Where the parts of a block of up to kBlockColumns lie, in bytes from its start.
struct BlockLayout {
  int columns = 0;
  int groups = 0;                                 // That have a scale of their own.
  std::array<size_t, kFactorCount> factors = {};  // Each is [its count in the block, 2 * lanes].
  size_t codes = 0;
  size_t bytes = 0;
};

// Weights laid out so that vector lanes run across output features. Each output is then summed by
// one lane, in the order of the columns, however many rows or threads a product has.
//
// A panel holds two vectors of features: [columns / run, 2 * lanes, run]. The run is 1, but 2 in
// bfloat16 and 8 in MXFP4, which widen by shifts. In FP8 and MXFP4 each group of columns follows
// its [2 * lanes] scales, so that a product reads straight through memory. In a gated matrix the
// first vector holds gates and the second their values.
//
// With integer levels a panel is a series of blocks, each its factors and then its codes. A scale
// that is the whole row's comes before them all. For each kMatrixBlock columns the codes are
// [words, 2 * lanes]: the words of formats/codes.h, first the low plane's and then the high one's.
// Bytes are held unsigned, as the fastest instruction takes them.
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

  // These three are for integer levels.
  int blocks() const { return (padded_columns_ + kBlockColumns - 1) / kBlockColumns; }
  const BlockLayout& block_layout(int block) const {
    return block + 1 < blocks() ? whole_block_ : last_block_;
  }
  // In bytes from the start of a panel.
  size_t block_start(int block) const { return row_scale_bytes_ + block * whole_block_.bytes; }

  // `values` are as Backend::WriteRows takes them. Different rows may be written at once.
  void WriteRow(int row, const std::byte* values);
  void ReadRow(int row, float* values) const;

 private:
  PackedMatrix(const MatrixShape& shape, int lanes);

  struct Place {
    std::byte* panel;
    int lane;
  };

  BlockLayout LayOutBlock(int columns) const;
  Place PlaceOf(int row) const;

  // Calls move(packed, offset, size) for each piece of a row: its place here, its offset in the
  // row as Backend::WriteRows takes it, and its size, which is mostly a compile-time constant.
  template <size_t kRunBytes, class Move>
  void ForEachPiece(int row, Move move) const;
  template <class Move>
  void ForEachPieceOfBlocks(int row, Move move) const;
  template <class Move>
  void ForEachPiece(int row, Move move) const;

  int lanes_;
  int padded_columns_;
  int panels_;
  size_t panel_bytes_;
  size_t row_scale_bytes_ = 0;
  BlockLayout whole_block_;
  BlockLayout last_block_;
  std::unique_ptr<Buffer> buffer_;
};

}  // namespace tandem::cpu
