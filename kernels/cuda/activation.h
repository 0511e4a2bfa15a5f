#pragma once

// The activations of gated MLPs.

#include "kernels/cuda/device.h"

namespace tandem::cuda {

// bound * tanh(x / bound), by its series where the exponential would cancel.
TANDEM_DEVICE float Bounded(float x, float bound) {
  if (bound == 0) return x;
  const float t = x * Reciprocal(bound);
  const float square = t * t;
  if (square < 0.01F) return x * fmaf(square, fmaf(square, 2.0F / 15, -1.0F / 3), 1);
  return bound * (2 * Sigmoid(2 * t) - 1);
}

TANDEM_DEVICE bool IsSilu(const Activation& activation) {
  return activation.limit == 0 && activation.gate_bound == 0 && activation.value_bound == 0 &&
         activation.slope == 1 && activation.curve == 0 && activation.value_offset == 0;
}

TANDEM_DEVICE float Activate(const Activation& activation, float gate, float value) {
  if (activation.limit > 0) {
    gate = Min(gate, activation.limit);
    value = Min(Max(value, -activation.limit), activation.limit);
  }
  float slope = activation.slope;
  if (activation.curve != 0) slope = fmaf(activation.curve * gate, gate, slope);
  value = Bounded(value, activation.value_bound);
  if (activation.value_offset != 0) value += activation.value_offset;
  return Bounded(gate, activation.gate_bound) * Sigmoid(gate * slope) * value;
}

}  // namespace tandem::cuda
