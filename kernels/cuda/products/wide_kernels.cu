// The portable products of many rows.

#include "kernels/cuda/products/product_block.h"

namespace tandem::cuda {
namespace {

template <Width kWidth>
TANDEM_KERNEL(kProductThreads)
ProductKernel(TANDEM_IN_PLACE Product product) {
  MultiplyBlock<kWidth>(product, BlockX());
}

}  // namespace

const void* MediumKernelAddress() { return KernelAddress(ProductKernel<Width::kMedium>); }
const void* WideKernelAddress() { return KernelAddress(ProductKernel<Width::kWide>); }

}  // namespace tandem::cuda
