// Writes and reads single rows of a packed matrix.

#include "kernels/cuda/matrix.h"

#include "kernels/cuda/weight_formats.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;

// Where one row of a stack of matrices lies.
class PackedRow {
 public:
  TANDEM_DEVICE PackedRow(const MatrixView& stack, int row) {
    const int rows = stack.outputs * (stack.gated ? 2 : 1);
    matrix_ = stack.At(row / rows);
    row %= rows;
    const int feature = row % stack.outputs;
    tile_ = feature / (stack.gated ? 8 : 16);
    half_ = stack.gated ? row / stack.outputs : row % 16 / 8;
    four_ = feature % 8;
  }

  // The word that holds `column` and its neighbours.
  TANDEM_DEVICE uint32_t& Word(int column, int plane = 0) const {
    Words* lane = reinterpret_cast<Words*>(matrix_.data) + four_ * 4 + column % kSlabColumns / 8 +
                  matrix_.Offset(tile_ / 2, column / kSlabColumns, plane);
    const int step = column % 8 / 4;
    if (matrix_.type == DType::kMxFloat4) return lane->at[tile_ % 2 * 2 + half_];
    if (HasByteCodes(matrix_.type)) return lane[tile_ % 2 * kWarpLanes].at[half_ * 2 + step];
    return lane[(step * 2 + tile_ % 2) * kWarpLanes].at[column % 4 / 2 * 2 + half_];
  }

  TANDEM_DEVICE std::byte* Scale(int column) const {
    return matrix_.ScalesOf(tile_ / 2, column / kSlabColumns) +
           (four_ * 4 + tile_ % 2 * 2 + half_) * matrix_.scale_size();
  }

  TANDEM_DEVICE float Value(int column) const {
    if (HasByteCodes(matrix_.type)) {
      const float scale = *reinterpret_cast<float*>(Scale(column));
      return matrix_.type == DType::kInt8 ? Int8Code::Value(Word(column), column % 4, scale)
                                          : Float8Code::Value(Word(column), column % 4, scale);
    }
    if (matrix_.type == DType::kMxFloat4) {
      return Float4Format::Value(Word(column), column % 8, static_cast<uint32_t>(*Scale(column)));
    }
    float value = 0;
    for (int plane = 0; plane < matrix_.planes; ++plane) {
      value += column % 2 == 0 ? FirstOf(Word(column, plane)) : SecondOf(Word(column, plane));
    }
    return value;
  }

 private:
  MatrixView matrix_;
  int tile_;
  int half_;  // Of the tile's 16 rows.
  int four_;  // Which four lanes hold the row.
};

struct WriteParams {
  MatrixView matrix;
  const std::byte* values;
  int first_row;
  int value_bytes;  // See MatrixShape.
  int row_bytes;
  int word_columns;
};

// A row of blocks for each row, and a thread for each pair of columns.
TANDEM_KERNEL(kThreads) WriteKernel(WriteParams p) {
  const int column = 2 * (BlockY() * kThreads + ThreadIndex());
  if (column >= p.matrix.columns) return;
  const auto load = [&](int at) {
    if (at >= p.matrix.columns) return 0.0F;
    const size_t index = static_cast<size_t>(BlockX()) * p.matrix.columns + at;
    if (p.matrix.type == DType::kFloat32) return reinterpret_cast<const float*>(p.values)[index];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(p.values)[index];
    return p.matrix.type == DType::kFloat16 ? WidenFloat16(bits) : FirstOf(bits);
  };
  const PackedRow row(p.matrix, p.first_row + BlockX());
  for (int plane = 0; plane < p.matrix.planes; ++plane) {
    row.Word(column, plane) = PackPlane(load(column), load(column + 1), plane);
  }
}

// Likewise with a thread for each word of codes. The rows need not be aligned.
TANDEM_KERNEL(kThreads) WriteCodesKernel(WriteParams p) {
  const int word = BlockY() * kThreads + ThreadIndex();
  const int column = word * p.word_columns;
  if (column >= p.matrix.columns) return;
  const std::byte* from = p.values + static_cast<size_t>(BlockX()) * p.row_bytes;
  const PackedRow row(p.matrix, p.first_row + BlockX());
  uint32_t codes = 0;
  for (int at = 4 * word; at < Min(4 * word + 4, p.value_bytes); ++at) {
    codes |= static_cast<uint32_t>(from[at]) << at % 4 * 8;
  }
  row.Word(column) = codes;
  const int scale_columns = p.matrix.scale_slabs * kSlabColumns;
  if (column % scale_columns != 0) return;
  from += p.value_bytes + column / scale_columns * p.matrix.scale_size();
  for (int i = 0; i < p.matrix.scale_size(); ++i) row.Scale(column)[i] = from[i];
}

struct EmbedParams {
  MatrixView table;
  int table_rows;
  const TokenId* tokens;
  TokenMap map;
  Tensor out;
};

TANDEM_KERNEL(kThreads) EmbedKernel(EmbedParams p) {
  const int column = BlockY() * kThreads + ThreadIndex();
  if (column >= p.out.columns) return;
  const int row = p.map.Row(p.tokens[BlockX()], p.table_rows);
  RowOf(p.out, BlockX())[column] = row < 0 ? 0 : PackedRow(p.table, row).Value(column);
}

}  // namespace

void WriteRows(Context& context, const DeviceMatrix& matrix, int first_row, int rows,
               const std::byte* values) {
  const MatrixShape& shape = matrix.shape();
  const bool quantized = IsQuantized(shape.type);
  const int word_columns = quantized ? (HasByteCodes(shape.type) ? 4 : 8) : 2;
  Launch(context, quantized ? WriteCodesKernel : WriteKernel,
         {.x = rows, .y = DivideUp(shape.columns, word_columns * kThreads), .threads = kThreads},
         {matrix.view(), values, first_row, static_cast<int>(shape.value_bytes()),
          static_cast<int>(shape.row_bytes()), word_columns});
}

void Embed(Context& context, const DeviceMatrix& table, const TokenId* tokens, const TokenMap& map,
           Tensor out) {
  Launch(context, EmbedKernel,
         {.x = out.rows, .y = DivideUp(out.columns, kThreads), .threads = kThreads},
         {table.view(), table.shape().rows, tokens, map, out});
}

}  // namespace tandem::cuda
