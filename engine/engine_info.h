#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace tandem {

// The layers of a model that choose experts.
struct ExpertLayout {
  // Of StepOutputs::experts.
  int columns() const { return static_cast<int>(routed_layers.size()) * chosen; }
  // Those of the layers before this one.
  int ColumnsBefore(int layer) const {
    return static_cast<int>(std::ranges::lower_bound(routed_layers, layer) -
                            routed_layers.begin()) *
           chosen;
  }

  int layers = 0;                  // All of the model's.
  std::vector<int> routed_layers;  // In ascending order. Empty for a dense model.
  int experts = 0;                 // In each of those.
  int chosen = 0;                  // For each row.
};

struct EngineInfo {
  // Sequences in one call of Engine::Draft.
  int max_drafts() const { return draft_block > 0 ? max_logit_rows / (draft_block + 1) : 0; }

  std::string architecture;
  int vocab_size = 0;
  int context_length = 0;
  // Positions that all sequences together can hold in every layer. With sliding windows more fit.
  int cache_tokens = 0;
  int block_tokens = 0;        // Positions in a StateBlock.
  int max_rows = 0;            // In one pass.
  int max_logit_rows = 0;      // In one pass, and in one call of Engine::StartLogits.
  int max_tentative_rows = 0;  // In one pass. With fixed state, less any that await Commit.
  int max_sequences = 0;       // States alive at one time. 0 means any number.
  int max_running = 0;         // What a scheduler should keep to, fixed state or not. 0 likewise.
  int draft_block = 0;         // The most tokens that Draft gives a sequence. 0 without a drafter.
  int stages = 1;              // Of the pipeline. So many passes in flight keep all of them busy.
  ExpertLayout experts;
};

}  // namespace tandem
