#pragma once

// The steps that take each head of a row.

#include "kernels/cuda/latent_kernels.h"
#include "kernels/cuda/steps/steps.h"

namespace tandem::cuda {

TANDEM_DEVICE void RunItem(const NormalizeHeadsStep& step, int item) {
  const int index = item * kStepWarps + Warp();
  const int row = index / step.in.count;
  const int head = index % step.in.count;
  if (row >= step.in.tensor.rows) return;
  const int width = step.in.width;
  const float* in = step.in.at(row, head);
  const auto average = [&](auto term) {
    float sum = 0;
    for (int i = Lane(); i < width; i += kWarpLanes) sum += term(in[i]);
    return WarpReduce(sum, Plus()) / static_cast<float>(width);
  };
  const float mean = step.bias != nullptr ? average([](float x) { return x; }) : 0;
  const float variance = average([&](float x) { return (x - mean) * (x - mean); });
  const float scale = 1 / sqrtf(variance + step.epsilon);
  const int column = step.out.FirstColumn(head);
  for (int i = Lane(); i < width; i += kWarpLanes) {
    const float x = (in[i] - mean) * scale * (step.weight != nullptr ? step.weight[i] : 1);
    Put(step.bias != nullptr ? x + step.bias[i] : x, step.out.tensor, row, column + i);
  }
}

TANDEM_DEVICE void RunItem(const RotateHeadsStep& step, int item) {
  const int half = step.in.width / 2;
  const int64_t first = int64_t{item} * RotateHeadsStep::kItemPairs;
  const int64_t end = Min(first + RotateHeadsStep::kItemPairs, step.pairs());
  for (int64_t pair = first + ThreadIndex(); pair < end; pair += kStepThreads) {
    const int index = static_cast<int>(pair / half);
    const int row = index / step.in.count;
    const int head = index % step.in.count;
    const float* turns = step.rotation.data != nullptr ? RowOf(step.rotation, row) : nullptr;
    RotatePair(step.in.at(row, head), turns, step.pairing, half, static_cast<int>(pair % half),
               step.out.at(row, head));
  }
}

TANDEM_DEVICE void RunItem(const StoreEntriesStep& step, int item) {
  const int row = item * kStepWarps + Warp();
  if (row >= step.entries.tensor.rows) return;
  const int position = step.pass.PositionOf(row);
  if (!step.cache.EndsAt(position)) return;
  const int32_t* pages = PageTableOf(step.pass, row);
  const int entry = position / step.cache.ratio;
  const float* values = step.entries.at(row, 0);
  if (step.cache.fp8) {
    auto* codes = step.cache.Find<uint8_t>(pages, entry);
    auto* scale = reinterpret_cast<float*>(codes + step.cache.scale_offset());
    return StoreFloat8(values, step.cache.width, codes, scale);
  }
  for (int i = Lane(); i < step.cache.width; i += kWarpLanes) {
    if (step.planes == 2) {
      Put(values[i], step.cache.Find<float>(pages, entry) + i);
    } else {
      Put(values[i], step.cache.Find<Half>(pages, entry) + i);
    }
  }
}

}  // namespace tandem::cuda
