// CUTLASS's grouped kernels, for experts in bfloat16.

#include "kernels/cuda/hopper/cutlass_product.cuh"

namespace tandem::cuda::hopper {

template const char* Multiply<128, 32, true, false>(const void*, CallPlace);
template const char* Multiply<128, 128, true, false>(const void*, CallPlace);

}  // namespace tandem::cuda::hopper
