// The portable twin of the products in FP8 arithmetic. No mma instruction has the sums of an FP8
// wgmma, so this works them out in integers. It is slow, and is meant for checks.

#include "kernels/cuda/products/tile_writer.h"
#include "kernels/cuda/products/tiling.h"
#include "kernels/formats/tensor_core_sum.h"

namespace tandem::cuda {
namespace {

TANDEM_DEVICE float SumPart(const std::byte* weights, const std::byte* row) {
  constexpr TensorCore kCore = kHopperFloat8;
  float sum = 0;
  for (int first = 0; first < kPartColumns; first += kCore.group) {
    Factor left[kCore.group];
    Factors<1> right[kCore.group];
    TANDEM_UNROLL
    for (int k = 0; k < kCore.group; ++k) {
      left[k] = Factor::OfFloat8(static_cast<uint32_t>(weights[first + k]));
      const Factor own = Factor::OfFloat8(static_cast<uint32_t>(row[first + k]));
      right[k] = {{own.mantissa}, {own.exponent}};
    }
    AddGroup<1>(kCore, left, right, &sum);
  }
  return sum;
}

TANDEM_DEVICE float Sum(const Product& p, int matrix, int feature, int row) {
  float total = 0;
  for (int column = 0; column < p.weights.columns; column += kPartColumns) {
    const float sum =
        SumPart(p.weights.Row(matrix, feature) + column, p.Input(matrix, row) + column);
    const float weight_scale = *reinterpret_cast<float*>(p.weights.Scale(matrix, feature, column));
    total += sum * weight_scale * *p.InputScale(matrix, row, column / kPartColumns);
  }
  return total;
}

// A block for each 16 features of each matrix, whose warps take tiles of rows in turn.
TANDEM_KERNEL(kProductThreads) Float8Kernel(TANDEM_IN_PLACE Product p) {
  const int matrix = BlockY();
  const int first_feature = BlockX() * kTileFeatures;
  const RowSpan rows = p.RowsOf(matrix);
  const TileWriter writer(p, matrix, first_feature, Lane());
  for (int first = rows.first + Warp() * kTileRows; first < rows.end;
       first += BlockWarps() * kTileRows) {
    Floats sums[1] = {};
    TANDEM_KEEP_LOOP
    for (int i = 0; i < 4; ++i) {
      const int row = first + Lane() % 4 * 2 + i % 2;
      if (row < rows.end)
        sums[0].at[i] = Sum(p, matrix, first_feature + Lane() / 4 + i / 2 * 8, row);
    }
    writer.Write({first, rows.end}, sums);
  }
}

}  // namespace

const void* Float8KernelAddress() { return KernelAddress(Float8Kernel); }

}  // namespace tandem::cuda
