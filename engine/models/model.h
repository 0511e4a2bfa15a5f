#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "engine/layers/pass.h"

namespace tandem {

class Dspark;
class Vocabulary;

struct ModelSizes {
  int vocab_size = 0;
  int context_length = 0;
  int layers = 0;
  int width = 0;            // Of a layer's output.
  int scratch_columns = 0;  // The most that a pass takes at once.
  size_t page_bytes = 0;    // For all layers.
  // Pages are taken and shared in blocks of this many positions, a multiple of kPageTokens. A
  // block's pages lie side by side, so a layer may treat it as one page of their total size.
  int block_tokens = kPageTokens;
  size_t slot_bytes = 0;   // A sequence's fixed state, for all layers.
  int record_columns = 0;  // What all layers together record of a held row.
  int draft_block = 0;
};

// An architecture's weights and equations. It holds nothing of any sequence.
class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelSizes& sizes() const = 0;
  virtual const Vocabulary& vocabulary() const = 0;
  // Null unless Forward also writes a drafter's context.
  virtual const Dspark* drafter() const { return nullptr; }
  // Runs every row through the layers, and writes the logits of `logit_rows`.
  virtual absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const = 0;
  // Advances the slots over rows that an earlier pass held back, from their records, exactly as if
  // it had not. The pass has no tokens and no held rows, and the pages need no change.
  virtual void Replay(Pass /*pass*/) const {}
};

}  // namespace tandem
