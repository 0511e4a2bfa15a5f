#pragma once

// The arithmetic of routing, one value at a time, for host and device.

#include <cmath>

#include "kernels/ops/experts.h"
#include "proto/sampling/portable_math.h"

namespace tandem {

TANDEM_HOST_DEVICE inline float Logistic(float x) { return 1 / (1 + portable::ExpFloat(-x)); }

// A softmax's scores have yet to be divided by their sum. `largest` is the largest logit.
TANDEM_HOST_DEVICE inline float ScoreOf(ExpertScore score, float logit, float largest) {
  if (score == ExpertScore::kSoftmax) return portable::ExpFloat(logit - largest);
  if (score == ExpertScore::kSigmoid) return Logistic(logit);
  return std::sqrt(logit > 20 ? logit
                              : static_cast<float>(portable::Log1p(portable::ExpFloat(logit))));
}

// `total` is the sum of the row's chosen scores.
TANDEM_HOST_DEVICE inline float WeightOf(const Routing& routing, float score, float total) {
  return (routing.normalize ? score / (total + 1e-20F) : score) * routing.scale;
}

// `scales` is null, or has one for each expert.
TANDEM_HOST_DEVICE inline float Scaled(float weight, const float* scales, int expert) {
  return scales != nullptr ? weight * scales[expert] : weight;
}

}  // namespace tandem
