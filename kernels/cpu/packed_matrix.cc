#include "kernels/cpu/packed_matrix.h"

#include <hwy/base.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "kernels/formats/convert.h"

namespace tandem::cpu {
namespace {

size_t RowBytes(MatrixShape shape, int columns) {
  shape.columns = columns;
  return shape.row_bytes();
}

constexpr int kInt8Offset = TraitsOf(DType::kInt8).zero_code;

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
      panel_bytes_(RowBytes(shape, padded_columns_) * 2 * lanes) {
  if (!HasIntegerLevels(shape.type)) return;
  const TypeTraits& traits = TraitsOf(shape.type);
  CHECK(kBlockColumns % shape.scale_columns == 0 && shape.scale_columns >= traits.least_group);
  padded_columns_ = hwy::RoundUpTo(padded_columns_, InputGroupColumns(shape));
  if (traits.row_is_block) row_scale_bytes_ = shape.factor(kBlockScale).bytes() * 2 * lanes;
  whole_block_ = LayOutBlock(kBlockColumns);
  last_block_ = LayOutBlock(padded_columns_ - (blocks() - 1) * kBlockColumns);
  panel_bytes_ = block_start(blocks() - 1) + last_block_.bytes;
}

BlockLayout PackedMatrix::LayOutBlock(int columns) const {
  MatrixShape part = shape();
  part.columns = columns;
  BlockLayout layout = {.columns = columns, .groups = part.scales_per_row()};
  const int factors = TraitsOf(part.type).row_is_block ? kBlockScale : kFactorCount;
  for (int factor = 0; factor < factors; ++factor) {
    layout.factors[factor] = layout.codes;
    layout.codes += part.factor(factor).bytes() * 2 * lanes_;
  }
  layout.bytes = layout.codes + part.value_bytes() * 2 * lanes_;
  return layout;
}

absl::StatusOr<std::unique_ptr<PackedMatrix>> PackedMatrix::Create(const MatrixShape& shape,
                                                                   int lanes, Arena& arena) {
  std::unique_ptr<PackedMatrix> matrix(new PackedMatrix(shape, lanes));
  ASSIGN_OR_RETURN(matrix->buffer_,
                   arena.Allocate(matrix->panel_bytes() * matrix->panels() * shape.count));
  return matrix;
}

PackedMatrix::Place PackedMatrix::PlaceOf(int row) const {
  const MatrixShape& shape = this->shape();
  const int feature = row % shape.rows % shape.outputs();
  const int features_in_panel = shape.gated ? lanes_ : 2 * lanes_;
  return {panel(row / shape.rows, feature / features_in_panel),
          row % shape.rows / shape.outputs() * lanes_ + feature % features_in_panel};
}

template <size_t kRunBytes, class Move>
void PackedMatrix::ForEachPiece(int row, Move move) const {
  const MatrixShape& shape = this->shape();
  const size_t width = 2 * lanes_;
  auto [packed, lane] = PlaceOf(row);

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
void PackedMatrix::ForEachPieceOfBlocks(int row, Move move) const {
  const MatrixShape& shape = this->shape();
  const size_t width = 2 * lanes_;
  const auto [panel, lane] = PlaceOf(row);

  for (int factor = 0; factor < kFactorCount; ++factor) {
    const FactorLayout numbers = shape.factor(factor);
    const size_t size = SizeOf(numbers.type);
    const bool of_row = factor >= kBlockScale && row_scale_bytes_ > 0;
    const int per_block = of_row ? 1 : kBlockColumns / numbers.columns;
    size_t at = shape.factor_start(factor);
    for (int first = 0, block = 0; first < numbers.count; first += per_block, ++block) {
      const size_t start = of_row ? 0 : block_start(block) + block_layout(block).factors[factor];
      for (int i = 0; i < std::min(per_block, numbers.count - first); ++i, at += size) {
        move(panel + start + (i * width + lane) * size, at, size);
      }
    }
  }

  constexpr size_t kWord = sizeof(uint32_t);
  const int bits = TraitsOf(shape.type).bits;
  const int low_words = LowBits(bits);  // Of kMatrixBlock columns.
  const size_t low_end = bits == 8 ? shape.columns : HighPlaneStart(shape.columns);
  size_t low_at = 0;
  size_t high_at = low_end;
  for (int block = 0; block < blocks(); ++block) {
    const BlockLayout& layout = block_layout(block);
    std::byte* packed = panel + block_start(block) + layout.codes + lane * kWord;
    for (int column = 0; column < layout.columns; column += kMatrixBlock) {
      for (int word = 0; word < low_words; ++word, low_at += kWord, packed += width * kWord) {
        // Only a row of bytes can end inside a run.
        if (low_at + kWord > low_end) return move(packed, low_at, low_end - low_at);
        move(packed, low_at, kWord);
      }
      for (int word = low_words; word < bits; ++word, high_at += kWord, packed += width * kWord) {
        move(packed, high_at, kWord);
      }
    }
  }
}

template <class Move>
void PackedMatrix::ForEachPiece(int row, Move move) const {
  if (HasIntegerLevels(shape().type)) return ForEachPieceOfBlocks(row, move);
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
