#include "kernels/cuda/steps/run_item.h"

namespace tandem::cuda {
namespace {

TANDEM_KERNEL(kStepThreads) StepKernel(TANDEM_IN_PLACE AnyStep step) {
  LetLaterKernelsStart();
  RunItem(step, BlockX());
}

}  // namespace

const void* StepKernelAddress() { return KernelAddress(StepKernel); }

}  // namespace tandem::cuda
