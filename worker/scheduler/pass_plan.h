#pragma once

#include <vector>

#include "worker/scheduler/slot.h"

namespace tandem {

// The rows of one sequence in the next pass. The last `logit_rows` need logits, as does a row for
// each token of the draft that follows them.
struct Chunk {
  Slot* slot;
  int rows;
  int logit_rows;
  std::vector<TokenId> draft;
};

struct PassPlan {
  int rows() const {
    int total = 0;
    for (const Chunk& chunk : chunks) total += chunk.rows + static_cast<int>(chunk.draft.size());
    return total;
  }

  std::vector<Chunk> chunks;
  // Before any drafts.
  int rows_left = 0;
  int logit_rows_left = 0;
  int scored_rows_left = 0;
};

}  // namespace tandem
