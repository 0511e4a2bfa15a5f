#pragma once

// How the portable kernels cut a product into blocks. No tiling changes a bit.

#include "kernels/cuda/products/product.h"

namespace tandem::cuda {

inline constexpr int kProductThreads = 256;

// A block multiplies `features` stored rows by `rows` rows. They pass through a ring of stages in
// shared memory, each `columns` long.
struct Tiling {
  int features;
  int rows;
  int warp_features;  // Each warp's part of the result. Warps beyond the last part only fetch.
  int warp_rows;
  int columns;
  int stages;
  int code_stages;  // Of quantised weights, which also need a tile to be widened into.

  // A stage is the rows, then the weights, and then any factors: [slabs, factors, features].
  TANDEM_HOST_DEVICE constexpr int row_bytes() const { return 2 * rows * columns; }
  TANDEM_HOST_DEVICE constexpr int weight_bytes(bool codes) const {
    return (codes ? 1 : 2) * features * columns;
  }
  TANDEM_HOST_DEVICE constexpr int stage_bytes(bool codes) const {
    const int scale_bytes = codes ? kSlabFactorBytes * features * (columns / kSlabColumns) : 0;
    return row_bytes() + weight_bytes(codes) + scale_bytes;
  }
  constexpr int shared_bytes(bool codes) const {
    return codes ? code_stages * stage_bytes(true) + weight_bytes(false)
                 : stages * stage_bytes(false);
  }

  // Blocks that share weights are neighbours, so that the L2 cache serves all but one.
  TANDEM_HOST_DEVICE int RowBlocks(const Product& product) const {
    return product.grouped() ? product.grouping.batch_count : DivideUp(product.rows, rows);
  }
  TANDEM_HOST_DEVICE int FeatureBlocks(const Product& product) const {
    return DivideUp(product.weights.stored_rows(), features);
  }
  TANDEM_HOST_DEVICE int Blocks(const Product& product) const {
    return RowBlocks(product) * FeatureBlocks(product) * (product.grouped() ? 1 : product.matrices);
  }
};

enum class Width { kNarrow, kMedium, kWide };

// Each fits the 99 KB of the smallest card. The narrow one's speed is that of the memory, so all
// its warps keep 36 to 48 KB of weights on their way while up to four multiply.
TANDEM_HOST_DEVICE constexpr Tiling TilingOf(Width width) {
  if (width == Width::kNarrow) return {32, 16, 16, 8, 128, 7, 10};
  if (width == Width::kMedium) return {32, 64, 16, 16, 128, 3, 3};
  return {128, 128, 64, 32, 64, 3, 3};
}

// The parameter of each is a Product.
const void* MediumKernelAddress();
const void* WideKernelAddress();
// FP8 arithmetic in integers, with a warp for each 16 features of each matrix.
const void* Float8KernelAddress();

}  // namespace tandem::cuda
