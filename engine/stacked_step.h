#pragma once

// A forward pass as its caller describes it: in sequences and tokens.

#include <vector>

#include "kernels/token_map.h"

namespace tandem {

class SequenceState;

// Whose carried state (keys and values, convolution history, recurrent memory) a group of rows
// updates.
enum class RowState {
  kPerSequence,  // Batched decode: each row is the next token of its own sequence.
  kShared,       // Prefill chunk or draft check: the rows update one sequence, in order.
};

struct RowGroup {
  RowState row_state = RowState::kShared;
  std::vector<SequenceState*> states;  // One for each row, or one for them all.
  // One for each row: a token's id, or the WinnerOf a draw of the last Engine::StartLogits.
  std::vector<TokenId> tokens;
  int tentative_rows = 0;  // The last ones of a kShared group. They await Commit.
  // The rows end in the middle of a prompt. Later requests are unlikely to branch off there, so
  // what the prefix cache needs to resume there is given up once the sequence has moved on.
  bool mid_prompt = false;
};

// Rows are numbered through the groups in order.
struct StackedStep {
  std::vector<RowGroup> groups;  // No sequence appears twice.
  std::vector<int> logit_rows;
  bool shows_experts = false;  // Fills in StepOutputs::experts. It changes no bit.
};

}  // namespace tandem
