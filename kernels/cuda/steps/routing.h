#pragma once

// The steps that choose each row's experts, and sort the choices by expert.

#include "kernels/cuda/device.h"
#include "kernels/cuda/steps/steps.h"
#include "kernels/ops/routing_math.h"

namespace tandem::cuda {

inline constexpr float kLowestScore = -0x1.fffffep127F;

// Sorts as the value does, and among equals puts the lower index higher.
TANDEM_DEVICE uint64_t KeyOf(const float* values, int index) {
  return uint64_t{OrderOf(values[index])} << 32 | ~static_cast<uint32_t>(index);
}

TANDEM_DEVICE void ScoreExperts(const Routing& routing, const float* logits, float* scores) {
  float largest = kLowestScore;
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) largest = Max(largest, logits[i]);
  largest = WarpReduce(largest, Larger());
  float total = 0;
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) {
    scores[i] = ScoreOf(routing.score, logits[i], largest);
    total += scores[i];
  }
  if (routing.score != ExpertScore::kSoftmax) return;
  total = WarpReduce(total, Plus());
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) scores[i] /= total;
}

// A lane for each group.
TANDEM_DEVICE void KeepBestGroups(const Routing& routing, float* ranks, float* sums) {
  const int size = routing.experts / routing.groups;
  for (int group = Lane(); group < routing.groups; group += kWarpLanes) {
    float best = kLowestScore;
    float second = kLowestScore;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = Max(second, Min(best, ranks[i]));
      best = Max(best, ranks[i]);
    }
    sums[group] = Max(kLowestScore, best + second);
  }
  SyncWarp();
  for (int group = Lane(); group < routing.groups; group += kWarpLanes) {
    int better = 0;
    for (int i = 0; i < routing.groups; ++i) better += KeyOf(sums, i) > KeyOf(sums, group);
    if (better < routing.chosen_groups) continue;
    for (int i = group * size; i < (group + 1) * size; ++i) ranks[i] = -INFINITY;
  }
  SyncWarp();
}

// Lane i gets the i-th best expert.
TANDEM_DEVICE int ChooseExpert(const RouteStep& step, const float* scores, float* ranks) {
  const Routing& routing = step.routing;
  for (int i = Lane(); i < routing.experts; i += kWarpLanes) {
    // Even NaN ranks above an expert of a group that is dropped.
    ranks[i] = Max(kLowestScore, scores[i] + (step.bias != nullptr ? step.bias[i] : 0));
  }
  SyncWarp();
  if (routing.chosen_groups < routing.groups) {
    KeepBestGroups(routing, ranks, ranks + routing.experts);
  }
  int expert = 0;
  uint64_t last = ~uint64_t{0};
  for (int place = 0; place < routing.chosen; ++place) {
    uint64_t best = 0;
    for (int i = Lane(); i < routing.experts; i += kWarpLanes) {
      const uint64_t key = KeyOf(ranks, i);
      if (key < last) best = Max(best, key);
    }
    last = WarpReduce(best, Larger());
    if (Lane() == place) expert = ~static_cast<uint32_t>(last);
  }
  return expert;
}

TANDEM_DEVICE void RunItem(const RouteStep& step, int item) {
  static_assert(kMaxChosenExperts <= kWarpLanes);
  const int row = item * RouteStep::kItemRows + Warp();
  if (Warp() >= RouteStep::kItemRows || row >= step.logits.rows) return;
  float* scores = Shared<float>() + Warp() * step.warp_floats();
  ScoreExperts(step.routing, RowOf(step.logits, row), scores);
  SyncWarp();
  float* experts = RowOf(step.choices.experts, row);
  const bool live = Lane() < step.routing.chosen;
  int expert = 0;
  if (step.choose) {
    expert = ChooseExpert(step, scores, scores + step.routing.experts);
    if (live) experts[Lane()] = expert;
  } else if (live) {
    expert = experts[Lane()];
  }
  const float score = live ? scores[expert] : 0;
  const float total = WarpReduce(score, Plus());
  if (!live) return;
  const float weight = WeightOf(step.routing, score, total);
  RowOf(step.choices.weights, row)[Lane()] = Scaled(weight, step.scales, expert);
}

// The sum of the values of the lanes below this one.
TANDEM_DEVICE int SumBelow(int value) {
  int sum = value;
  TANDEM_UNROLL
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const int lower = Shuffle(sum, Max(Lane() - distance, 0));
    if (Lane() >= distance) sum += lower;
  }
  return sum - value;
}

// Turns each expert's count into its first place in the order, and lists the batches. One warp.
TANDEM_DEVICE void PlaceExperts(const GroupStep& step, int* counts) {
  const Grouping& grouping = step.grouping;
  int placed = 0;
  int listed = 0;
  for (int expert = Lane(); expert - Lane() < step.expert_count; expert += kWarpLanes) {
    const int count = expert < step.expert_count ? counts[expert] : 0;
    const int first = placed + SumBelow(count);
    int batch = listed + SumBelow(DivideUp(count, grouping.batch_size));
    for (int done = 0; done < count; done += grouping.batch_size) {
      grouping.batches[batch++] = {expert, first + done, Min(grouping.batch_size, count - done)};
    }
    if (expert < step.expert_count) counts[expert] = grouping.starts[expert] = first;
    placed = Shuffle(first + count, kWarpLanes - 1);
    listed = Shuffle(batch, kWarpLanes - 1);
  }
  if (Lane() == 0) grouping.starts[step.expert_count] = placed;
  for (int i = listed + Lane(); i < grouping.batch_count; i += kWarpLanes) grouping.batches[i] = {};
}

TANDEM_DEVICE void RunItem(const GroupStep& step, int /*item*/) {
  auto* counts = Shared<int>();  // [expert_count]
  for (int i = ThreadIndex(); i < step.expert_count; i += kStepThreads) counts[i] = 0;
  SyncBlock();
  const auto count = [&](int choice) {
    return AtomicAdd(counts + static_cast<int>(step.experts[choice]), 1);
  };
  for (int i = ThreadIndex(); i < step.choices; i += kStepThreads) count(i);
  SyncBlock();
  if (Warp() == 0) PlaceExperts(step, counts);
  SyncBlock();
  for (int i = ThreadIndex(); i < step.choices; i += kStepThreads)
    step.grouping.order[count(i)] = i;
}

}  // namespace tandem::cuda
