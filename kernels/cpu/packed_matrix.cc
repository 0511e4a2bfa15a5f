#include "kernels/cpu/packed_matrix.h"

#include <hwy/base.h>

#include <cstring>

#include "absl/status/status_macros.h"
#include "kernels/convert.h"

namespace tandem::cpu {
namespace {

template <size_t kBytes>
void Scatter(const std::byte* from, size_t bytes, std::byte* to, size_t stride) {
  for (; bytes >= kBytes; bytes -= kBytes, from += kBytes, to += stride) {
    std::memcpy(to, from, kBytes);
  }
  std::memcpy(to, from, bytes);
}

}  // namespace

PackedMatrix::PackedMatrix(const MatrixShape& shape, int lanes)
    : Matrix(shape),
      lanes_(lanes),
      padded_columns_(hwy::RoundUpTo(shape.columns, kMatrixBlock)),
      panels_(hwy::RoundUpTo(shape.rows, kMatrixBlock) / (2 * lanes)) {}

absl::StatusOr<std::unique_ptr<PackedMatrix>> PackedMatrix::Create(const MatrixShape& shape,
                                                                   int lanes, Arena& arena) {
  std::unique_ptr<PackedMatrix> matrix(new PackedMatrix(shape, lanes));
  ASSIGN_OR_RETURN(matrix->buffer_, arena.Allocate(matrix->panels() * matrix->panel_bytes()));
  return matrix;
}

std::byte* PackedMatrix::RowStart(int row) const {
  const size_t lane_bytes = run() * SizeOf(shape().type);
  if (!shape().gated) return panel(row / (2 * lanes_)) + row % (2 * lanes_) * lane_bytes;
  const int output = row % shape().outputs();
  const int vector = row / shape().outputs();
  return panel(output / lanes_) + (vector * lanes_ + output % lanes_) * lane_bytes;
}

void PackedMatrix::WriteRow(int row, const std::byte* values) {
  const size_t bytes = shape().columns * SizeOf(shape().type);
  if (shape().type == DType::kFloat16) {
    Scatter<2>(values, bytes, RowStart(row), 2 * lanes_ * 2);
  } else {
    Scatter<4>(values, bytes, RowStart(row), 2 * lanes_ * 4);
  }
}

void PackedMatrix::ReadRow(int row, float* values) const {
  const DType type = shape().type;
  const std::byte* start = RowStart(row);
  for (int column = 0; column < shape().columns; ++column) {
    const int in_run = column & (run() - 1);
    values[column] =
        LoadValue(type, start + ((column - in_run) * 2 * lanes_ + in_run) * SizeOf(type));
  }
}

}  // namespace tandem::cpu
