#pragma once

// How our own kernels cut a product into blocks. No tiling changes a bit.

#include "kernels/cuda/products/product.h"

namespace tandem::cuda {

inline constexpr int kProductThreads = 256;

// The codes and factors of so many weights, as code_tile.h lays them out.
TANDEM_HOST_DEVICE constexpr int CodeTileBytes(int features, int columns) {
  return columns * (features + 1) + columns / kSlabColumns * kSlabFactorBytes * features;
}

// One block's share of a product.
struct BlockShare {
  TANDEM_HOST_DEVICE int row_count() const { return rows.end - rows.first; }

  int matrix;
  int first_feature;  // A stored row.
  int feature_count;
  RowSpan rows;  // Empty if the block is not needed.
};

// A block multiplies `features` stored rows by `rows` rows. They pass through rings of stages in
// shared memory, each `columns` long.
struct Tiling {
  int features;
  int rows;
  int columns;

  TANDEM_HOST_DEVICE constexpr int row_bytes() const { return 2 * rows * columns; }
  TANDEM_HOST_DEVICE constexpr int weight_bytes() const { return 2 * features * columns; }
  TANDEM_HOST_DEVICE constexpr int code_bytes() const { return CodeTileBytes(features, columns); }

  TANDEM_HOST_DEVICE int RowBlocks(const Product& product) const {
    return product.grouped() ? product.grouping.batch_count : DivideUp(product.rows, rows);
  }
  TANDEM_HOST_DEVICE int FeatureBlocks(const Product& product) const {
    return DivideUp(product.weights.stored_rows(), features);
  }
  TANDEM_HOST_DEVICE int Blocks(const Product& product) const {
    return RowBlocks(product) * FeatureBlocks(product) * (product.grouped() ? 1 : product.matrices);
  }

  // Blocks that share weights are neighbours, so that the L2 cache serves all but one. For experts
  // it is those that share rows, so that the blocks that are not needed come last, and the kernels
  // before this one must have ended.
  TANDEM_HOST_DEVICE BlockShare ShareOf(const Product& product, int block) const {
    const int feature_blocks = FeatureBlocks(product);
    BlockShare share;
    if (product.grouped()) {
      const Batch batch = product.grouping.batches[block / feature_blocks];
      share.matrix = batch.expert;
      share.first_feature = block % feature_blocks * features;
      share.rows = product.RowsAt(batch.first, batch.first + batch.count);
    } else {
      const int row_blocks = RowBlocks(product);
      const int first_row = block % row_blocks * rows;
      share.matrix = block / row_blocks / feature_blocks;
      share.first_feature = block / row_blocks % feature_blocks * features;
      share.rows = {first_row, first_row + rows < product.rows ? first_row + rows : product.rows};
    }
    const int features_left = product.weights.stored_rows() - share.first_feature;
    share.feature_count = features_left < features ? features_left : features;
    return share;
  }
};

// Of the portable kernels, each of which fits the 99 KB of the smallest card.
enum class Width { kNarrow, kMedium, kWide };

TANDEM_HOST_DEVICE constexpr Tiling TilingOf(Width width) {
  if (width == Width::kNarrow) return {32, 16, 256};
  if (width == Width::kMedium) return {32, 64, 128};
  return {128, 128, 64};
}

inline constexpr int kRowStages = 3;
// The narrow kernel's speed is that of the memory, so it keeps more weights on their way.
TANDEM_HOST_DEVICE constexpr int WeightStages(Width width) {
  return width == Width::kNarrow ? 4 : kRowStages;
}
// That codes are widened into. The narrow kernel fills one while it multiplies the other.
TANDEM_HOST_DEVICE constexpr int WidenedTiles(Width width) {
  return width == Width::kNarrow ? 2 : 1;
}

// Shared memory is the stages of rows, and then those of weights, or else the widened tiles and the
// stages of codes.
constexpr int SharedBytes(Width width, bool codes) {
  const Tiling tiling = TilingOf(width);
  const int weight_tiles = codes ? WidenedTiles(width) : WeightStages(width);
  return kRowStages * tiling.row_bytes() + weight_tiles * tiling.weight_bytes() +
         (codes ? WeightStages(width) * tiling.code_bytes() : 0);
}

// The parameter of each is a Product.
const void* MediumKernelAddress();
const void* WideKernelAddress();
// FP8 arithmetic in integers, with a warp for each 16 features of each matrix.
const void* Float8KernelAddress();

}  // namespace tandem::cuda
