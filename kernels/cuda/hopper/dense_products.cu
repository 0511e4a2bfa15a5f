// CUTLASS's kernels for one matrix, or a block-diagonal stack, in bfloat16.

// These kernels then wait for the one before, and so can be dependent launches.
#define CUTLASS_ENABLE_GDC_FOR_SM90

#include "kernels/cuda/hopper/cutlass_product.cuh"

namespace tandem::cuda::hopper {

template const char* Multiply<64, 32, false, false>(const void*, CallPlace);
template const char* Multiply<64, 64, false, false>(const void*, CallPlace);
template const char* Multiply<64, 128, false, false>(const void*, CallPlace);
template const char* Multiply<64, 256, false, false>(const void*, CallPlace);
template const char* Multiply<128, 128, false, false>(const void*, CallPlace);
template const char* Multiply<128, 256, false, false>(const void*, CallPlace);

}  // namespace tandem::cuda::hopper
