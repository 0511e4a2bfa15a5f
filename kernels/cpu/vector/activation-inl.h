// The activations of gated MLPs. Highway includes this once for each target.
#if defined(TANDEM_KERNELS_CPU_ACTIVATION_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TANDEM_KERNELS_CPU_ACTIVATION_INL_H_
#undef TANDEM_KERNELS_CPU_ACTIVATION_INL_H_
#else
#define TANDEM_KERNELS_CPU_ACTIVATION_INL_H_
#endif

#include "kernels/cpu/vector/simd-inl.h"
#include "kernels/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::cpu::HWY_NAMESPACE {

// bound * tanh(x / bound), by its series where the exponential would cancel.
HWY_INLINE Vector Bounded(Vector x, float bound) {
  if (bound == 0) return x;
  const Vector t = hn::Div(x, Splat(bound));
  const Vector square = hn::Mul(t, t);
  const Vector series =
      hn::MulAdd(square, hn::MulAdd(square, Splat(2.0F / 15), Splat(-1.0F / 3)), Splat(1));
  const Vector grown = Exp(hn::Add(t, t));
  const Vector tanh = hn::Div(hn::Sub(grown, Splat(1)), hn::Add(grown, Splat(1)));
  return hn::IfThenElse(hn::Lt(square, Splat(0.01F)), hn::Mul(x, series),
                        hn::Mul(tanh, Splat(bound)));
}

HWY_INLINE Vector Activate(const Activation& activation, Vector gate, Vector value) {
  if (activation.limit > 0) {
    gate = hn::Min(gate, Splat(activation.limit));
    value = hn::Clamp(value, Splat(-activation.limit), Splat(activation.limit));
  }
  Vector slope = Splat(activation.slope);
  if (activation.curve != 0)
    slope = hn::MulAdd(hn::Mul(Splat(activation.curve), gate), gate, slope);
  const Vector divisor = hn::Add(Splat(1), Exp(hn::Neg(hn::Mul(gate, slope))));
  const Vector opened = hn::Div(Bounded(gate, activation.gate_bound), divisor);
  value = Bounded(value, activation.value_bound);
  if (activation.value_offset != 0) value = hn::Add(value, Splat(activation.value_offset));
  return hn::Mul(opened, value);
}

}  // namespace tandem::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
