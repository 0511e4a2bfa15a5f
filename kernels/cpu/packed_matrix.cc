#include "kernels/cpu/packed_matrix.h"

#include <hwy/base.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/formats/convert.h"

namespace tandem::cpu {
namespace {

size_t RowBytes(MatrixShape shape, int columns) {
  shape.columns = columns;
  return shape.row_bytes();
}

// Adds kInt8Offset to signed codes, or takes it off again.
void ToggleOffset(std::byte* codes, int count) {
  int at = 0;
  for (; at + 8 <= count; at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, codes + at, sizeof(word));
    word ^= uint64_t{0x0101010101010101} * kInt8Offset;
    std::memcpy(codes + at, &word, sizeof(word));
  }
  for (; at < count; ++at) codes[at] ^= std::byte{kInt8Offset};
}

}  // namespace

PackedMatrix::PackedMatrix(const MatrixShape& shape, int lanes)
    : Matrix(shape),
      lanes_(lanes),
      padded_columns_(hwy::RoundUpTo(shape.columns, kMatrixBlock)),
      panels_(hwy::RoundUpTo(shape.rows, RowBlock(IsQuantized(shape.type))) / (2 * lanes)),
      panel_bytes_(RowBytes(shape, padded_columns_) * 2 * lanes) {}

absl::StatusOr<std::unique_ptr<PackedMatrix>> PackedMatrix::Create(const MatrixShape& shape,
                                                                   int lanes, Arena& arena) {
  std::unique_ptr<PackedMatrix> matrix(new PackedMatrix(shape, lanes));
  ASSIGN_OR_RETURN(matrix->buffer_,
                   arena.Allocate(matrix->panel_bytes() * matrix->panels() * shape.count));
  return matrix;
}

template <size_t kRunBytes, class Move>
void PackedMatrix::ForEachPiece(int row, Move move) const {
  const MatrixShape& shape = this->shape();
  const size_t width = 2 * lanes_;
  const int feature = row % shape.rows % shape.outputs();
  const int features_in_panel = shape.gated ? lanes_ : width;
  const int lane = row % shape.rows / shape.outputs() * lanes_ + feature % features_in_panel;
  std::byte* packed = panel(row / shape.rows, feature / features_in_panel);

  const bool scaled = IsQuantized(shape.type);
  const size_t bytes = shape.value_bytes();
  const size_t scale_size = shape.scale_size();
  const size_t group_bytes = scaled ? RowBytes(shape, shape.scale_columns) - scale_size : bytes;
  for (size_t at = 0, scale_at = bytes; at < bytes; scale_at += scale_size) {
    if (scaled) {
      scale_size == 1 ? move(packed + lane, scale_at, 1) : move(packed + lane * 4, scale_at, 4);
      packed += width * scale_size;
    }
    const size_t end = std::min(bytes, at + group_bytes);
    for (; at + kRunBytes <= end; at += kRunBytes, packed += width * kRunBytes) {
      move(packed + lane * kRunBytes, at, kRunBytes);
    }
    if (at < end) return move(packed + lane * kRunBytes, at, end - at);
  }
}

template <class Move>
void PackedMatrix::ForEachPiece(int row, Move move) const {
  if (shape().type == DType::kFloat8) return ForEachPiece<1>(row, move);
  if (shape().type == DType::kFloat16) return ForEachPiece<2>(row, move);
  ForEachPiece<4>(row, move);
}

void PackedMatrix::WriteRow(int row, const std::byte* values) {
  if (shape().type == DType::kInt8) {
    thread_local std::vector<std::byte> offset;
    offset.assign(values, values + shape().row_bytes());
    ToggleOffset(offset.data(), shape().columns);
    values = offset.data();
  }
  ForEachPiece(row, [values](std::byte* packed, size_t at, size_t size) {
    std::memcpy(packed, values + at, size);
  });
}

void PackedMatrix::ReadRow(int row, float* values) const {
  std::vector<std::byte> bytes(shape().row_bytes());
  ForEachPiece(row, [to = bytes.data()](const std::byte* packed, size_t at, size_t size) {
    std::memcpy(to + at, packed, size);
  });
  if (shape().type == DType::kInt8) ToggleOffset(bytes.data(), shape().columns);
  WidenRow(shape(), bytes.data(), values);
}

}  // namespace tandem::cpu
