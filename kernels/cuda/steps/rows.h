#pragma once

// The steps that take whole rows: adding, normalising and packing.

#include "kernels/cuda/device.h"
#include "kernels/cuda/steps/steps.h"
#include "kernels/formats/float8.h"

namespace tandem::cuda {

inline constexpr int kBatchValues = 16;  // Of a thread.

// Calls use(i, load(i)) for each i in [begin, count). A thread loads a batch before it uses any of
// it, so that it waits for memory only once.
template <class Load, class Use>
TANDEM_DEVICE void ForEachInBatches(int begin, int count, Load load, Use use) {
  for (int first = begin + ThreadIndex(); first < count; first += kBatchValues * kStepThreads) {
    float values[kBatchValues];
    TANDEM_UNROLL
    for (int i = 0; i < kBatchValues; ++i) {
      const int at = first + i * kStepThreads;
      values[i] = at < count ? load(at) : 0;
    }
    TANDEM_UNROLL
    for (int i = 0; i < kBatchValues; ++i) {
      const int at = first + i * kStepThreads;
      if (at < count) use(at, values[i]);
    }
  }
}

TANDEM_DEVICE void RunItem(const AddStep& step, int item) {
  const size_t first = static_cast<size_t>(item) * AddStep::kItemValues;
  const int count = Min<size_t>(step.size - first, AddStep::kItemValues);
  float* sum = step.sum + first;
  ForEachInBatches(
      0, count, [&](int at) { return sum[at] + step.addend[first + at]; },
      [&](int at, float value) { sum[at] = value; });
}

// The first batch, which is the whole of most rows, stays in registers with its weights.
TANDEM_DEVICE void RunItem(const NormStep& step, int row) {
  constexpr int kHeldColumns = kBatchValues * kStepThreads;
  const int columns = step.in.columns;
  float* values = RowOf(step.in, row);
  const bool adds = step.addend != nullptr;
  const float* addends = step.addend + (adds ? static_cast<size_t>(row) * columns : 0);
  const auto load = [&](int at) { return adds ? values[at] + addends[at] : values[at]; };
  float squares = 0;
  const auto take = [&](int at, float value) {
    if (adds) values[at] = value;
    squares += value * value;
  };
  const auto for_each_held = [&](auto use) {
    TANDEM_UNROLL
    for (int i = 0; i < kBatchValues; ++i) {
      const int at = i * kStepThreads + ThreadIndex();
      if (at < columns) use(i, at);
    }
  };
  float held[kBatchValues] = {};
  float held_addends[kBatchValues] = {};
  float weights[kBatchValues] = {};
  for_each_held([&](int i, int at) { held[i] = values[at]; });
  if (adds) for_each_held([&](int i, int at) { held_addends[i] = addends[at]; });
  for_each_held([&](int i, int at) { weights[i] = step.weight[at]; });
  for_each_held([&](int i, int at) { take(at, adds ? held[i] += held_addends[i] : held[i]); });
  ForEachInBatches(kHeldColumns, columns, load, take);

  squares = BlockReduce(squares, Plus(), Shared<float>());
  const float scale = 1 / sqrtf(squares / static_cast<float>(columns) + step.epsilon);
  for_each_held([&](int i, int at) { Put(held[i] * scale * weights[i], step.out, row, at); });
  ForEachInBatches(
      kHeldColumns, columns, [&](int at) { return values[at] * scale * step.weight[at]; },
      [&](int at, float value) { Put(value, step.out, row, at); });
}

// A thread for each eight columns.
TANDEM_DEVICE void PackPlanes(const PackStep& step, int from_row, std::byte* to) {
  const int pieces = DivideUp(step.columns, 8);
  for (int piece = ThreadIndex(); piece < step.runs * pieces; piece += kStepThreads) {
    const int run = piece / pieces;
    const int first = piece % pieces * 8;
    float values[8];
    TANDEM_UNROLL
    for (int i = 0; i < 8; ++i) {
      const bool present = first + i < step.columns;
      values[i] = present ? Get(step.in, from_row, run * step.columns + first + i) : 0;
    }
    for (int plane = 0; plane < step.out.planes; ++plane) {
      Words words;
      TANDEM_UNROLL
      for (int i = 0; i < 4; ++i) words.at[i] = PackPlane(values[2 * i], values[2 * i + 1], plane);
      reinterpret_cast<Words*>(to + plane * step.out.plane_bytes)[piece] = words;
    }
  }
}

// A warp for each part, whose largest value becomes the largest code. Values are rounded to
// bfloat16 first, so that it makes no difference whether `in` is an operand.
TANDEM_DEVICE void PackCodes(const PackStep& step, int from_row, int row, std::byte* to) {
  static_assert(kPartColumns == 4 * kWarpLanes);
  constexpr float kLeastLargest = 0x1p-100F;  // Keeps the scale of zeros above 0.
  for (int part = Warp(); part < step.runs * step.columns / kPartColumns; part += kStepWarps) {
    const int first = part * kPartColumns + 4 * Lane();
    float values[4];
    uint64_t largest = MagnitudeOf(kLeastLargest);
    TANDEM_UNROLL
    for (int i = 0; i < 4; ++i) {
      values[i] = FirstOf(PackBFloat16(Get(step.in, from_row, first + i), 0));
      largest = Max<uint64_t>(largest, MagnitudeOf(values[i]));
    }
    const float scale = FloatOf(WarpReduce(largest, Larger())) / kLargestFloat8;
    const float inverse = 1 / scale;
    uint32_t codes = 0;
    TANDEM_UNROLL
    for (int i = 0; i < 4; ++i) codes |= uint32_t{ToFloat8(values[i] * inverse)} << 8 * i;
    *reinterpret_cast<uint32_t*>(to + first) = codes;
    auto* scales = const_cast<float*>(step.out.scales);
    if (Lane() == 0) scales[static_cast<size_t>(part) * step.rows + row] = scale;
  }
}

TANDEM_DEVICE void RunItem(const PackStep& step, int row) {
  const int from_row = step.choices != nullptr ? step.choices[row] / step.fan_out : row;
  auto* to = const_cast<std::byte*>(step.out.data) + static_cast<size_t>(row) * step.out.pitch;
  if (step.out.scales != nullptr) return PackCodes(step, from_row, row, to);
  PackPlanes(step, from_row, to);
}

}  // namespace tandem::cuda
