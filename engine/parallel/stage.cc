#include "engine/parallel/stage.h"

#include <algorithm>
#include <limits>

#include "absl/log/check.h"

namespace tandem {

// Finds the least sum of the squares of the stages' bytes.
std::vector<Stage> BalanceStages(std::span<const uint64_t> layer_bytes, uint64_t embedding_bytes,
                                 int count) {
  const int layers = layer_bytes.size();
  CHECK_LE(count, layers);
  std::vector<double> before = {0};  // The bytes before each layer, and then all.
  for (const uint64_t bytes : layer_bytes) before.push_back(before.back() + bytes);
  before[0] = std::min(embedding_bytes / 2.0, before.back() / count / 10);  // Not counted.

  struct Split {
    double cost = std::numeric_limits<double>::infinity();
    int last_cut = 0;
  };
  // [stages][end]: the best way to cut the layers before `end` into so many stages.
  std::vector best(count + 1, std::vector<Split>(layers + 1));
  best[0][0].cost = 0;
  for (int stages = 1; stages <= count; ++stages) {
    for (int end = stages; end <= layers; ++end) {
      for (int cut = stages - 1; cut < end; ++cut) {
        const double bytes = before[end] - before[cut];
        const double cost = best[stages - 1][cut].cost + bytes * bytes;
        // Of equal splits, that which leaves less to the stage with the head.
        if (cost <= best[stages][end].cost) best[stages][end] = {cost, cut};
      }
    }
  }
  std::vector<Stage> stages(count);
  for (int index = count - 1, end = layers; index > 0; --index) {
    end = best[index + 1][end].last_cut;
    stages[index].first_layer = stages[index - 1].end_layer = end;
  }
  return stages;
}

}  // namespace tandem
