// CUTLASS's kernels for one matrix, or a block-diagonal stack, in bfloat16.

#include "kernels/cuda/hopper/cutlass_product.cuh"

namespace tandem::cuda::hopper {

template const char* Multiply<64, 32, false, false>(const void*, CUstream_st*);
template const char* Multiply<64, 64, false, false>(const void*, CUstream_st*);
template const char* Multiply<64, 128, false, false>(const void*, CUstream_st*);
template const char* Multiply<128, 128, false, false>(const void*, CUstream_st*);
template const char* Multiply<128, 256, false, false>(const void*, CUstream_st*);

}  // namespace tandem::cuda::hopper
