#pragma once

#include <hwy/aligned_allocator.h>

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/thread_pool.h"

namespace tandem::cpu {

// Which of a stack of matrices gives each output row.
struct RowGroups {
  std::span<const int> order;  // The output rows, matrix by matrix.
  std::span<const int> ends;   // Where each matrix's rows end in `order`.
  int fan_out = 1;             // Output row i is made from input row i / fan_out.
};

struct MatMulArgs {
  Tensor in;
  const PackedMatrix& weights;
  Tensor bias;
  Tensor out;
  Precision precision;
  RowGroups groups;  // Empty means the product of Backend::MatMul.
  // If set: for each output row, null or what is added after the bias, and is laid out like that.
  const float* const* addends = nullptr;
};

// Grown as needed.
struct MatMulScratch {
  // Up to one register tile of output rows of one matrix.
  struct Tile {
    int matrix;
    std::span<const int> rows;
  };

  hwy::AlignedVector<float> packed;
  std::vector<Tile> tiles;
  std::vector<std::span<const Tile>> blocks;  // Tiles that meet the same weights together.
  std::vector<int> order;
  std::vector<int> ends;
};

// All matrices of a stack share one parallel loop, in which each is read once.
void MatMul(const MatMulArgs& args, MatMulScratch& scratch, ThreadPool& pool);

// Floats in a vector of the target that is dispatched to, which a PackedMatrix must be made for.
int VectorLanes();
// That target, as Highway numbers it.
int64_t DispatchedTarget();

}  // namespace tandem::cpu
