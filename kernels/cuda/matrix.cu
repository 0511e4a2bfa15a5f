// Writes and reads single rows of a packed matrix.

#include "kernels/cuda/matrix.h"

#include "kernels/cuda/device.h"

namespace tandem::cuda {
namespace {

constexpr int kThreads = 256;

// The word that holds an even column and the next.
TANDEM_DEVICE uint32_t& WordAt(const MatrixView& matrix, int row, int column, int plane) {
  int tile = row / 16;
  int in_tile = row % 16;
  if (matrix.gated) {
    tile = row % matrix.outputs / 8;
    in_tile = row / matrix.outputs * 8 + row % matrix.outputs % 8;
  }
  const int fragment = column % 8 / 4 * 2 + tile % 2;
  const int lane = in_tile % 8 * 4 + column % kSlabColumns / 8;
  Words* slab =
      reinterpret_cast<Words*>(matrix.data) + matrix.Offset(tile / 2, column / kSlabColumns, plane);
  return slab[fragment * kWarpLanes + lane].at[column % 4 + in_tile / 8];
}

struct WriteParams {
  MatrixView matrix;
  const std::byte* values;
  DType type;
  int first_row;
};

// A row of blocks for each row, and a thread for each pair of columns.
TANDEM_KERNEL(kThreads) WriteKernel(WriteParams p) {
  const int column = 2 * (BlockY() * kThreads + ThreadIndex());
  if (column >= p.matrix.columns) return;
  const auto load = [&](int at) {
    if (at >= p.matrix.columns) return 0.0F;
    const size_t index = static_cast<size_t>(BlockX()) * p.matrix.columns + at;
    if (p.type == DType::kFloat32) return reinterpret_cast<const float*>(p.values)[index];
    const uint16_t bits = reinterpret_cast<const uint16_t*>(p.values)[index];
    return p.type == DType::kFloat16 ? WidenFloat16(bits) : FirstOf(bits);
  };
  for (int plane = 0; plane < p.matrix.planes; ++plane) {
    WordAt(p.matrix, p.first_row + BlockX(), column, plane) =
        PackPlane(load(column), load(column + 1), plane);
  }
}

struct EmbedParams {
  MatrixView table;
  const int32_t* tokens;
  Tensor out;
};

TANDEM_KERNEL(kThreads) EmbedKernel(EmbedParams p) {
  const int column = BlockY() * kThreads + ThreadIndex();
  if (column >= p.out.columns) return;
  const int token = p.tokens[BlockX()];
  float value = 0;
  for (int plane = 0; plane < p.table.planes && token >= 0; ++plane) {
    const uint32_t pair = WordAt(p.table, token, column & ~1, plane);
    value += column % 2 == 0 ? FirstOf(pair) : SecondOf(pair);
  }
  RowOf(p.out, BlockX())[column] = value;
}

}  // namespace

void WriteRows(Context& context, const DeviceMatrix& matrix, int first_row, int rows,
               const std::byte* values) {
  const MatrixShape& shape = matrix.shape();
  Launch(context, WriteKernel,
         {.x = rows, .y = DivideUp(shape.columns, 2 * kThreads), .threads = kThreads},
         {matrix.view(), values, shape.type, first_row});
}

void Embed(Context& context, const DeviceMatrix& table, const int32_t* tokens, Tensor out) {
  Launch(context, EmbedKernel,
         {.x = out.rows, .y = DivideUp(out.columns, kThreads), .threads = kThreads},
         {table.view(), tokens, out});
}

}  // namespace tandem::cuda
