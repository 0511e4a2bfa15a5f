#pragma once

#include <vector>

#include "worker/scheduler/task.h"

namespace tandem {

// The rows of one sequence in the next pass. The last `logit_rows` need logits, as does a row for
// each token of the draft that follows them.
struct Chunk {
  Task* task;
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
  // The room that is left, before any drafts.
  int rows_left = 0;
  int logit_rows_left = 0;
  int scored_rows_left = 0;
};

// What is remembered of a pass until its time is known. Its tasks may be gone by then.
struct PassFacts {
  TimePoint queued;
  int rows = 0;
  int prompt_rows = 0;  // In chunks of more than one row.
  int plain_rows = 0;   // All but those of drafts.
  int load = 0;         // Those, and the streams that are in other passes of the pipeline.
  bool follows_prompt =
      false;  // It was started behind a prompt's rows, and so has waited for them.
  double expected_draft_tokens = 0;
  Seconds drafter_time{0};
  bool has_forced_drafts = false;
};

}  // namespace tandem
