#pragma once

// What every kernel source includes: the primitives, small routines on them, and the launch.

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "kernels/cuda/context.h"
#include "kernels/cuda/primitives.h"

namespace tandem::cuda {

inline constexpr float kLog2OfE = std::numbers::log2e_v<float>;

// Queues kernel(params). A kernel has one parameter: plain data, whose pointers are the device's.
template <class Params>
void Launch(Context& context, void (*kernel)(Params), const LaunchShape& shape,
            const std::type_identity_t<Params>& params) {
  context.stream.Launch(KernelAddress(kernel), shape, params);
}

// Likewise for a kernel that may start early, and so calls AwaitEarlierKernels in every thread.
template <class Params>
void LaunchDependent(Context& context, void (*kernel)(Params), const LaunchShape& shape,
                     const std::type_identity_t<Params>& params) {
  context.stream.LaunchDependent(KernelAddress(kernel), shape, params);
}

// The start of a dependent kernel that has nothing to do before its wait. It still saves the time
// of a launch.
TANDEM_DEVICE void FollowEarlierKernels() {
  LetLaterKernelsStart();
  AwaitEarlierKernels();
}

template <class T>
TANDEM_HOST_DEVICE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TANDEM_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

TANDEM_DEVICE int Lane() { return ThreadIndex() & (kWarpLanes - 1); }
TANDEM_DEVICE int Warp() { return static_cast<unsigned>(ThreadIndex()) / kWarpLanes; }
TANDEM_DEVICE int BlockWarps() { return static_cast<unsigned>(BlockThreads()) / kWarpLanes; }
// In a grid that has only the x dimension.
TANDEM_DEVICE size_t GlobalThread() {
  return static_cast<size_t>(BlockX()) * BlockThreads() + ThreadIndex();
}

TANDEM_DEVICE float* RowOf(const Tensor& tensor, int row) {
  return tensor.data + static_cast<size_t>(row) * tensor.columns;
}

TANDEM_DEVICE float Shuffle(float value, int lane) {
  return FloatOf(ShuffleWord(BitsOf(value), lane));
}
TANDEM_DEVICE int Shuffle(int value, int lane) { return ShuffleWord(value, lane); }
TANDEM_DEVICE uint64_t Shuffle(uint64_t value, int lane) {
  const uint64_t high = ShuffleWord(value >> 32, lane);
  return high << 32 | ShuffleWord(value, lane);
}

struct Plus {
  template <class T>
  TANDEM_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  template <class T>
  TANDEM_DEVICE T operator()(T a, T b) const {
    return Max(a, b);
  }
};

// Combines the values of each `kLanes` neighbouring lanes in a fixed tree. All get the result.
template <int kLanes = kWarpLanes, class T, class Combine>
TANDEM_DEVICE T WarpReduce(T value, Combine combine) {
  TANDEM_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = combine(value, Shuffle(value, Lane() ^ distance));
  }
  return value;
}

// Likewise for a block, in an order that depends on its size. `slots` is shared memory for a value
// from each warp, which the next call may use again.
template <class T, class Combine>
TANDEM_DEVICE T BlockReduce(T value, Combine combine, T* slots) {
  value = WarpReduce(value, combine);
  if (Lane() == 0) slots[Warp()] = value;
  SyncBlock();
  value = slots[0];
  for (int warp = 1; warp < BlockWarps(); ++warp) value = combine(value, slots[warp]);
  SyncBlock();
  return value;
}

// Whether this block is the last of `blocks` to call with this counter. It then sees all that the
// others wrote before they did, and the counter is 0 again. It overwrites the first word of shared
// memory.
TANDEM_DEVICE bool LastToArrive(int* counter, int blocks) {
  int* is_last = Shared<int>();
  SyncBlock();
  if (ThreadIndex() == 0) {
    Fence();
    *is_last = AtomicAdd(counter, 1) == blocks - 1 ? 1 : 0;
    if (*is_last != 0) *counter = 0;
    Fence();
  }
  SyncBlock();
  const bool result = *is_last != 0;
  SyncBlock();
  return result;
}

TANDEM_DEVICE float FirstOf(uint32_t pair) { return FloatOf(pair << 16); }
TANDEM_DEVICE float SecondOf(uint32_t pair) { return FloatOf(pair & 0xFFFF0000); }

// The bits of a bfloat16.
using Half = uint16_t;

TANDEM_DEVICE void Put(float value, float* to) { *to = value; }
TANDEM_DEVICE void Put(float value, Half* to) { *to = static_cast<Half>(PackBFloat16(value, 0)); }

// These three take operands too.
TANDEM_DEVICE void Put(float value, const Tensor& tensor, int row, int column) {
  if (tensor.operand) return Put(value, reinterpret_cast<Half*>(RowOf(tensor, row)) + column);
  Put(value, RowOf(tensor, row) + column);
}
// `column` is even.
TANDEM_DEVICE void PutPair(float first, float second, const Tensor& tensor, int row, int column) {
  float* values = RowOf(tensor, row);
  if (tensor.operand) {
    reinterpret_cast<uint32_t*>(values)[column / 2] = PackBFloat16(first, second);
  } else {
    values[column] = first;
    values[column + 1] = second;
  }
}
TANDEM_DEVICE float Get(const Tensor& tensor, int row, int column) {
  const float* values = RowOf(tensor, row);
  return tensor.operand ? FirstOf(reinterpret_cast<const Half*>(values)[column]) : values[column];
}

// Tensor cores take bfloat16. Plane 0 is a value rounded to that, and plane 1 is what the rounding
// left, rounded again. Together they hold 16 bits of it.
TANDEM_DEVICE uint32_t PackPlane(float first, float second, int plane) {
  const uint32_t high = PackBFloat16(first, second);
  return plane == 0 ? high : PackBFloat16(first - FirstOf(high), second - SecondOf(high));
}

// A product of split operands is the sum of terms 2, 1 and 0, the small ones first. Term 2 takes
// the left operand's plane 1, and term 1 the right's. Operands of one plane have only term 0.
TANDEM_DEVICE int LeftPlane(int term) { return term == 2 ? 1 : 0; }
TANDEM_DEVICE int RightPlane(int term) { return term == 1 ? 1 : 0; }

TANDEM_DEVICE float Exp(float x) { return Exp2(x * kLog2OfE); }
TANDEM_DEVICE float Sigmoid(float x) { return Reciprocal(1 + Exp(-x)); }

// An integer that sorts as the float does, with the two zeros equal.
TANDEM_DEVICE uint32_t OrderOf(float value) {
  const uint32_t bits = BitsOf(value + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 1U << 31;
}

TANDEM_DEVICE float FloatOfOrder(uint32_t order) {
  return FloatOf(order >> 31 != 0 ? order ^ 1U << 31 : ~order);
}

}  // namespace tandem::cuda
