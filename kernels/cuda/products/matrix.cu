// Writes and reads single rows of a matrix.

#include "kernels/cuda/products/matrix.h"

#include "kernels/cuda/products/levels.h"
#include "kernels/formats/codes.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;

// Where one row of a stack of matrices lies.
class StoredRow {
 public:
  TANDEM_DEVICE StoredRow(const MatrixView& stack, int row) : stack_(stack) {
    const int rows = stack.outputs * (stack.gated ? 2 : 1);
    matrix_ = row / rows;
    row_ = row % rows;
    if (!stack.gated) return;
    const int feature = row_ % stack.outputs;
    row_ = feature / 8 * kTileFeatures + row_ / stack.outputs * 8 + feature % 8;
  }

  TANDEM_DEVICE std::byte* bytes(int plane = 0) const { return stack_.Row(matrix_, row_, plane); }
  TANDEM_DEVICE std::byte* Scale(int column, int factor) const {
    return stack_.Scale(matrix_, row_, column, factor);
  }

  TANDEM_DEVICE float Value(int column) const {
    if (!IsQuantized(stack_.type)) {
      float value = 0;
      for (int plane = 0; plane < stack_.planes; ++plane) {
        value += FirstOf(reinterpret_cast<const Half*>(bytes(plane))[column]);
      }
      return value;
    }
    const auto* low = reinterpret_cast<const uint32_t*>(bytes());
    const auto* high = reinterpret_cast<const uint32_t*>(bytes() + HighPlaneStart(stack_.columns));
    float value = 0;
    WithQuantizedType(stack_.type, [&]<DType kType> {
      const Scaling<kType> scaling(stack_,
                                   [&](int factor, int /*size*/) { return Scale(column, factor); });
      value = scaling(LevelAt<kType>(low, high, column));
    });
    return value;
  }

 private:
  const MatrixView& stack_;
  int matrix_;
  int row_;
};

struct WriteParams {
  MatrixView matrix;
  const std::byte* values;
  int first_row;
  int value_bytes;  // See MatrixShape.
  int row_bytes;
  int factor_starts[kFactorCount];
};

// A row of blocks for each row, and a thread for each pair of columns.
TANDEM_KERNEL(kThreads) WriteKernel(WriteParams p) {
  const int pair = BlockY() * kThreads + ThreadIndex();
  if (2 * pair >= p.matrix.columns) return;
  const auto load = [&](int at) {
    if (at >= p.matrix.columns) return 0.0F;
    const size_t index = static_cast<size_t>(BlockX()) * p.matrix.columns + at;
    if (p.matrix.type == DType::kFloat32) return reinterpret_cast<const float*>(p.values)[index];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(p.values)[index];
    return p.matrix.type == DType::kFloat16 ? WidenFloat16(bits) : FirstOf(bits);
  };
  const StoredRow row(p.matrix, p.first_row + BlockX());
  for (int plane = 0; plane < p.matrix.planes; ++plane) {
    reinterpret_cast<uint32_t*>(row.bytes(plane))[pair] =
        PackPlane(load(2 * pair), load(2 * pair + 1), plane);
  }
}

// Likewise with a thread for each word of codes. The first threads also move one number of each
// factor. The rows need not be aligned.
TANDEM_KERNEL(kThreads) WriteCodesKernel(WriteParams p) {
  const int word = BlockY() * kThreads + ThreadIndex();
  if (4 * word >= p.value_bytes) return;
  const std::byte* from = p.values + static_cast<size_t>(BlockX()) * p.row_bytes;
  const StoredRow row(p.matrix, p.first_row + BlockX());
  uint32_t codes = 0;
  for (int at = 4 * word; at < Min(4 * word + 4, p.value_bytes); ++at) {
    codes |= static_cast<uint32_t>(from[at]) << at % 4 * 8;
  }
  reinterpret_cast<uint32_t*>(row.bytes())[word] = codes;
  TANDEM_UNROLL
  for (int factor = 0; factor < kFactorCount; ++factor) {
    const FactorView& view = p.matrix.factors[factor];
    if (word >= DivideUp(p.matrix.columns, view.columns)) continue;
    const std::byte* number = from + p.factor_starts[factor] + word * view.size;
    for (int i = 0; i < view.size; ++i) row.Scale(word * view.columns, factor)[i] = number[i];
  }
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
  RowOf(p.out, BlockX())[column] = row < 0 ? 0 : StoredRow(p.table, row).Value(column);
}

}  // namespace

void WriteRows(Context& context, const DeviceMatrix& matrix, int first_row, int rows,
               const std::byte* values) {
  const MatrixShape& shape = matrix.shape();
  WriteParams params = {matrix.view(), values, first_row, static_cast<int>(shape.value_bytes()),
                        static_cast<int>(shape.row_bytes())};
  for (int i = 0; i < kFactorCount; ++i) {
    params.factor_starts[i] = static_cast<int>(shape.factor_start(i));
  }
  const bool codes = IsQuantized(shape.type);
  const int words = codes ? DivideUp(params.value_bytes, 4) : DivideUp(shape.columns, 2);
  Launch(context, codes ? WriteCodesKernel : WriteKernel,
         {.x = rows, .y = DivideUp(words, kThreads), .threads = kThreads}, params);
}

void Embed(Context& context, const DeviceMatrix& table, const TokenId* tokens, const TokenMap& map,
           Tensor out) {
  Launch(context, EmbedKernel,
         {.x = out.rows, .y = DivideUp(out.columns, kThreads), .threads = kThreads},
         {table.view(), table.shape().rows, tokens, map, out});
}

}  // namespace tandem::cuda
