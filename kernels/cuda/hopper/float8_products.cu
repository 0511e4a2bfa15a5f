// CUTLASS's block-scaled kernels, dense and grouped, for FP8 arithmetic.

#include "kernels/cuda/hopper/cutlass_product.cuh"

namespace tandem::cuda::hopper {

template const char* Multiply<128, 32, false, true>(const void*, CallPlace);
template const char* Multiply<128, 128, false, true>(const void*, CallPlace);
template const char* Multiply<128, 32, true, true>(const void*, CallPlace);
template const char* Multiply<128, 128, true, true>(const void*, CallPlace);

}  // namespace tandem::cuda::hopper
