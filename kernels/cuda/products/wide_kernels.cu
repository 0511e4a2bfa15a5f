// The portable products of many rows.

#include "kernels/cuda/products/wide_block.h"

namespace tandem::cuda {
namespace {

template <Width kWidth>
TANDEM_KERNEL(kProductThreads)
ProductKernel(TANDEM_IN_PLACE Product product) {
  LetLaterKernelsStart();
  if (product.grouped()) AwaitEarlierKernels();
  if (IsQuantized(product.weights.type)) {
    WideBlock<kWidth, true>(product, BlockX()).Run();
  } else {
    WideBlock<kWidth, false>(product, BlockX()).Run();
  }
}

}  // namespace

const void* MediumKernelAddress() { return KernelAddress(ProductKernel<Width::kMedium>); }
const void* WideKernelAddress() { return KernelAddress(ProductKernel<Width::kWide>); }

}  // namespace tandem::cuda
