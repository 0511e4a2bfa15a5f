#pragma once

#include <climits>
#include <cstdint>
#include <span>
#include <vector>

namespace tandem {

// The run of layers that one pipeline stage holds. The first stage also has the embedding, and the
// last the head and any drafter. The default one is the whole model.
struct Stage {
  static constexpr int kToTheEnd = INT_MAX;

  bool operator==(const Stage&) const = default;

  bool is_first() const { return first_layer == 0; }
  bool is_last() const { return end_layer == kToTheEnd; }
  // Where its layers end, in a model of so many.
  int End(int layers) const { return is_last() ? layers : end_layer; }

  int first_layer = 0;
  int end_layer = kToTheEnd;
};

// Cuts layers of these sizes into `count` stages that are as equal as can be. There must be at
// least `count` sizes. The first includes `embedding_bytes`, which take memory but no time. So half
// of them are not counted, up to a tenth of a stage's share.
std::vector<Stage> BalanceStages(std::span<const uint64_t> layer_bytes, uint64_t embedding_bytes,
                                 int count);

}  // namespace tandem
