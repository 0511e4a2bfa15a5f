#pragma once

#include <hwy/aligned_allocator.h>

#include "kernels/backend.h"
#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/thread_pool.h"

namespace tandem::cpu {

struct MatMulArgs {
  Tensor in;
  const PackedMatrix& weights;
  Tensor bias;
  Tensor out;
  Precision precision;
  hwy::AlignedVector<float>& scratch;  // Grown as needed.
};

void MatMul(const MatMulArgs& args, ThreadPool& pool);

// Floats in a vector of the target that is dispatched to, which a PackedMatrix must be made for.
int VectorLanes();
const char* TargetName();

}  // namespace tandem::cpu
