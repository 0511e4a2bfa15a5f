#include "kernels/cuda/steps/steps.h"

#include <cstring>

#include "kernels/cuda/products/narrow_launch.h"

namespace tandem::cuda {

template <class Step>
void RunStep(Context& context, Step step) {
  // A sum from each warp, unless the step says what it needs.
  AnyStep any = {Step::kKind, step.items(), static_cast<int>(sizeof(float)) * kStepWarps};
  if constexpr (requires { step.shared_bytes(); }) any.shared_bytes = step.shared_bytes();
  static_assert(sizeof(step) <= sizeof(any.bytes));
  ClearPadding(step);
  std::memcpy(any.bytes, &step, sizeof(step));
  if (JoinNarrowLaunch(context, any)) return;
  context.stream.LaunchDependent(
      StepKernelAddress(),
      {.x = any.items, .threads = kStepThreads, .shared_bytes = any.shared_bytes}, any);
}

template void RunStep(Context&, AddStep);
template void RunStep(Context&, NormStep);
template void RunStep(Context&, PackStep);
template void RunStep(Context&, NormalizeHeadsStep);
template void RunStep(Context&, RotateHeadsStep);
template void RunStep(Context&, StoreEntriesStep);
template void RunStep(Context&, RouteStep);
template void RunStep(Context&, GroupStep);

}  // namespace tandem::cuda
