#pragma once

// A matrix product as every kernel takes it, be it portable or a library's.
//
// All kernels give the same bits, since all sum in this order:
// - In bfloat16, one chain of tensor core sums over groups of 16 columns, in ascending order.
// - In float32, each term (see LeftPlane) in turn, in parts of kPartColumns. A part is such a
//   chain, and parts are added with rounding to nearest, since a chain cuts toward zero.
// - In FP8 arithmetic, parts of kPartColumns that are chains over groups of 32 columns. Each part
//   is multiplied by the weights' scale, then by the row's, and added.

#include "kernels/cuda/products/matrix.h"

namespace tandem::cuda {

inline constexpr int kTileRows = 8;  // That one Mma takes.
inline constexpr int kPartColumns = 128;

// The rows to multiply, in bfloat16 or as E4M3 codes. Each run of columns starts at a multiple of
// 16 bytes, and is padded with zeros to the next.
struct Operand {
  const std::byte* data;
  const float* scales;  // Of codes: [runs of kPartColumns, rows]. Null for bfloat16.
  int pitch;            // Bytes from one row to the next,
  int plane_bytes;      // from one plane to the next,
  int matrix_bytes;     // and from the columns of one matrix of a stack to those of the next.
  int planes;
};

// Choices of one expert that one block of a portable kernel multiplies.
struct Batch {
  int expert;
  int first;  // Into Grouping::order.
  int count;  // 0 in the batches that are not needed.
};

// A pass's choices of experts, sorted by expert. A result does not depend on its place here.
struct Grouping {
  int* order;   // The choices. Null if the product is not one of experts.
  int* starts;  // [experts + 1], into `order`.
  Batch* batches;
  int batch_count;
  int batch_size;
};

// The rows [first, end) of a product.
struct RowSpan {
  int first;
  int end;
};

// For experts, row r is choice order[first_choice + r], and is written to that row of `out`.
struct Product {
  MatrixView weights;
  Operand in;
  Grouping grouping;
  const float* bias;
  Tensor out;
  int matrices;
  int rows;
  int first_choice;
  int fan_out;  // If not 0, choice i reads row i / fan_out of `in`. Otherwise row r reads row r.

  TANDEM_HOST_DEVICE bool grouped() const { return grouping.order != nullptr; }

  // The rows that lie in these places of the order.
  TANDEM_HOST_DEVICE RowSpan RowsAt(int first_place, int end_place) const {
    const auto clamp = [&](int row) { return row < 0 ? 0 : (row > rows ? rows : row); };
    return {clamp(first_place - first_choice), clamp(end_place - first_choice)};
  }
  TANDEM_HOST_DEVICE RowSpan RowsOf(int matrix) const {
    if (!grouped()) return {0, rows};
    return RowsAt(grouping.starts[matrix], grouping.starts[matrix + 1]);
  }

  TANDEM_HOST_DEVICE const std::byte* Input(int matrix, int row) const {
    if (fan_out != 0) row = grouping.order[first_choice + row] / fan_out;
    return in.data + static_cast<size_t>(row) * in.pitch + matrix * in.matrix_bytes;
  }
  TANDEM_HOST_DEVICE const float* InputScale(int matrix, int row, int part) const {
    const int run = (grouped() ? 0 : matrix * (weights.columns / kPartColumns)) + part;
    return in.scales + static_cast<size_t>(run) * rows + row;
  }
};

}  // namespace tandem::cuda
