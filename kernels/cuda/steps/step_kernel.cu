#include "kernels/cuda/steps/run_item.h"

namespace tandem::cuda {
namespace {

TANDEM_SHARING_KERNEL(kStepThreads, 2) StepKernel(TANDEM_IN_PLACE AnyStep step) {
  LetLaterKernelsStart();
  if (BlockX() == 0) PrefetchWeights(step);
  AwaitEarlierKernels();
  RunItem(step, BlockX());
}

}  // namespace

const void* StepKernelAddress() { return KernelAddress(StepKernel); }

}  // namespace tandem::cuda
