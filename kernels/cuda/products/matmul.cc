#include "kernels/cuda/products/matmul.h"

#include <algorithm>

#include "kernels/cuda/hopper/calls.h"
#include "kernels/cuda/kernel_table.h"
#include "kernels/cuda/products/narrow_launch.h"
#include "kernels/cuda/products/tiling.h"
#include "kernels/cuda/steps/steps.h"

namespace tandem::cuda {
namespace {

constexpr int kPieceBytes = 16;  // What one copy moves, and where it must start.

// The medium kernel's time grows with the rows, while the wide one's stays the same until its
// blocks fill the card.
Width WidthFor(const Context& context, const Product& product) {
  const int rows = product.grouped() ? product.grouping.batch_size : product.rows;
  if (rows <= TilingOf(Width::kNarrow).rows && context.planes() == 1) return Width::kNarrow;
  if (rows <= TilingOf(Width::kMedium).rows) return Width::kMedium;
  if (product.grouped()) return Width::kWide;
  const int wide_blocks = TilingOf(Width::kWide).Blocks(product);
  return wide_blocks >= DivideUp(context.multiprocessors, 5) ? Width::kWide : Width::kMedium;
}

void LaunchProduct(Context& context, const Product& product, LibraryCall fast_kernel) {
  if (fast_kernel != nullptr) {
    hopper::ProductCall call = {product, context.library_scratch, context.multiprocessors};
    // CUTLASS takes whole pieces, and both sides are padded to them with zeros.
    call.product.weights.columns = DivideUp(product.weights.columns, 8) * 8;
    return context.stream.CallKernel(fast_kernel, call);
  }
  if (product.in.scales != nullptr) {
    const int feature_tiles = product.weights.stored_rows() / kTileFeatures;
    const int warps = std::min(DivideUp(product.rows, kTileRows), kProductThreads / 32);
    return context.stream.Launch(Float8KernelAddress(),
                                 {.x = feature_tiles, .y = product.matrices, .threads = 32 * warps},
                                 product);
  }
  const Width width = WidthFor(context, product);
  if (width == Width::kNarrow) return LaunchNarrow(context, product);
  context.stream.LaunchDependent(
      width == Width::kWide ? WideKernelAddress() : MediumKernelAddress(),
      {.x = TilingOf(width).Blocks(product),
       .threads = kProductThreads,
       .shared_bytes = SharedBytes(width, IsQuantized(product.weights.type))},
      product);
}

// Packs as many rows at a time as the workspace holds, and multiplies them.
void PackAndMultiply(Context& context, Tensor in, const Product& whole, bool float8,
                     LibraryCall fast_kernel) {
  const int columns = whole.weights.columns;
  const int runs = whole.grouped() ? 1 : whole.matrices;
  const int run_bytes = float8 ? columns : DivideUp(2 * columns, kPieceBytes) * kPieceBytes;
  Operand packed = {.data = context.workspace.data(),
                    .pitch = context.planes() * runs * run_bytes,
                    .plane_bytes = runs * run_bytes,
                    .matrix_bytes = whole.grouped() ? 0 : run_bytes,
                    .planes = context.planes()};
  const size_t scale_bytes = float8 ? sizeof(float) * runs * columns / kPartColumns : 0;
  const int most_rows = static_cast<int>(context.workspace.size() / (packed.pitch + scale_bytes));
  if (most_rows == 0) return context.stream.Fail("a row of a product is too long for this GPU");

  for (int first = 0; first < whole.rows; first += most_rows) {
    Product piece = whole;
    piece.rows = std::min(most_rows, whole.rows - first);
    const std::byte* end = packed.data + static_cast<size_t>(piece.rows) * packed.pitch;
    if (float8) packed.scales = reinterpret_cast<const float*>(end);
    PackStep pack = {.in = in, .out = packed, .rows = piece.rows, .runs = runs, .columns = columns};
    if (whole.grouped()) {
      pack.choices = whole.grouping.order + first;
      pack.fan_out = whole.fan_out;
      piece.first_choice = first;
    } else {
      pack.in = in.Rows(first, piece.rows);
      piece.out = whole.out.Rows(first, piece.rows);
    }
    piece.in = packed;
    piece.fan_out = 0;
    RunStep(context, pack);
    LaunchProduct(context, piece, fast_kernel);
  }
}

// `product` lacks its operand.
void Multiply(Context& context, Tensor in, const MatrixShape& shape, Product product,
              int pass_rows) {
  if (product.rows == 0) return;
  const auto kind = product.grouped() ? Operation::Kind::kExperts : Operation::Kind::kProduct;
  const FastKernel* chosen = context.kernels->Chosen({kind, shape}, pass_rows);
  const LibraryCall fast_kernel = chosen != nullptr ? chosen->call : nullptr;
  const bool float8 = TakesFloat8Arithmetic(context, shape);
  const int run_bytes = 2 * shape.columns;
  // CUTLASS cannot gather rows.
  const bool must_gather = product.grouped() && chosen != nullptr && !chosen->own;
  if (!in.operand || run_bytes % kPieceBytes != 0 || float8 || must_gather) {
    return PackAndMultiply(context, in, product, float8, fast_kernel);
  }
  product.in = {.data = reinterpret_cast<const std::byte*>(in.data),
                .pitch = static_cast<int>(sizeof(float)) * in.columns,
                .matrix_bytes = product.grouped() ? 0 : run_bytes,
                .planes = 1};
  LaunchProduct(context, product, fast_kernel);
}

}  // namespace

bool TakesFloat8Arithmetic(const Context& context, const MatrixShape& shape) {
  return context.fp8_arithmetic && shape.type == DType::kFloat8 &&
         shape.scale_columns == kPartColumns && shape.columns % kPartColumns == 0;
}

void MatMul(Context& context, Tensor in, const DeviceMatrix& weights, Tensor bias, Tensor out) {
  const Product product = {.weights = weights.view(),
                           .bias = bias.data,
                           .out = out,
                           .matrices = weights.shape().count,
                           .rows = in.rows};
  Multiply(context, in, weights.shape(), product, in.rows);
}

// Most experts should need one batch, so that their weights are read once.
int ExpertBatchSize(int choices, int experts) {
  for (const Width width : {Width::kNarrow, Width::kMedium}) {
    if (choices <= experts * TilingOf(width).rows * 3 / 4) return TilingOf(width).rows;
  }
  return TilingOf(Width::kWide).rows;
}

void MultiplyExperts(Context& context, Tensor in, int fan_out, const DeviceMatrix& weights,
                     Tensor biases, const Grouping& grouping, int pass_rows, Tensor out) {
  const Product product = {.weights = weights.view(),
                           .grouping = grouping,
                           .bias = biases.data,
                           .out = out,
                           .matrices = weights.shape().count,
                           .rows = out.rows,
                           .fan_out = fan_out};
  Multiply(context, in, weights.shape(), product, pass_rows);
}

}  // namespace tandem::cuda
