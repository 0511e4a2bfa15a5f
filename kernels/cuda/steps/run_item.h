#pragma once

#include "kernels/cuda/steps/heads.h"
#include "kernels/cuda/steps/routing.h"
#include "kernels/cuda/steps/rows.h"

namespace tandem::cuda {

// For the time before a dependent launch's wait, since a step's weights come from far.
TANDEM_DEVICE void PrefetchWeights(const AnyStep& step) {
  if (step.kind != StepKind::kNorm || ThreadIndex() != 0) return;
  const auto& norm = step.As<NormStep>();
  PrefetchToL2(norm.weight, norm.in.columns * static_cast<int>(sizeof(float)));
}

// By a block of kStepThreads.
TANDEM_DEVICE void RunItem(const AnyStep& step, int item) {
  switch (step.kind) {
    case StepKind::kAdd:
      return RunItem(step.As<AddStep>(), item);
    case StepKind::kNorm:
      return RunItem(step.As<NormStep>(), item);
    case StepKind::kPack:
      return RunItem(step.As<PackStep>(), item);
    case StepKind::kNormalizeHeads:
      return RunItem(step.As<NormalizeHeadsStep>(), item);
    case StepKind::kRotateHeads:
      return RunItem(step.As<RotateHeadsStep>(), item);
    case StepKind::kStoreEntries:
      return RunItem(step.As<StoreEntriesStep>(), item);
    case StepKind::kRoute:
      return RunItem(step.As<RouteStep>(), item);
    case StepKind::kGroup:
      return RunItem(step.As<GroupStep>(), item);
  }
}

}  // namespace tandem::cuda
