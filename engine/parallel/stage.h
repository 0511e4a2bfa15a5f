#pragma once

#include <climits>
#include <cstdint>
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

struct ModelBytes {
  uint64_t embedding = 0;
  std::vector<uint64_t> layers;  // The last one's include the head's.
};

// Cuts at least `count` layers into so many stages, of about equal bytes. A pass spends next to no
// time on the embedding, so one that outweighs a layer is not counted, if every stage then still
// holds its share to within an eighth.
std::vector<Stage> BalanceStages(const ModelBytes& bytes, int count);

}  // namespace tandem
