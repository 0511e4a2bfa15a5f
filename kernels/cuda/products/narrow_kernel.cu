#include "kernels/cuda/products/narrow_block.h"
#include "kernels/cuda/products/narrow_launch.h"
#include "kernels/cuda/steps/run_item.h"

namespace tandem::cuda {
namespace {

// Two blocks to a multiprocessor, so that a dependent launch finds room beside this one.
TANDEM_SHARING_KERNEL(kProductThreads, 2) NarrowKernel(TANDEM_IN_PLACE NarrowLaunch launch) {
  LetLaterKernelsStart();
  int index = 0;
  while (BlockX() >= launch.end_blocks[index]) ++index;
  const int first_block = index > 0 ? launch.end_blocks[index - 1] : 0;
  const Product& product = launch.products[index];
  if (BlockX() == 0) {
    for (int step = 0; step < launch.step_count; ++step) PrefetchWeights(launch.steps[step]);
  }
  if (product.grouped()) AwaitEarlierKernels();
  if (IsQuantized(product.weights.type)) {
    NarrowBlock<true>(product, BlockX() - first_block).Run();
  } else {
    NarrowBlock<false>(product, BlockX() - first_block).Run();
  }

  if (launch.step_count == 0 || !LastToArrive(launch.arrivals, GridX())) return;
  for (int step = 0; step < launch.step_count; ++step) {
    for (int item = 0; item < launch.steps[step].items; ++item) {
      RunItem(launch.steps[step], item);
      SyncBlock();
    }
  }
}

}  // namespace

const void* NarrowKernelAddress() { return KernelAddress(NarrowKernel); }

}  // namespace tandem::cuda
