#include "kernels/cuda/progress_kernel.h"

#include "kernels/cuda/primitives.h"

namespace tandem::cuda {
namespace {

TANDEM_KERNEL(kWarpLanes) ProgressKernel(ProgressParams p) {
  if (ThreadIndex() == 0) *p.count = p.value;
}

}  // namespace

const void* ProgressKernelAddress() { return KernelAddress(ProgressKernel); }

}  // namespace tandem::cuda
