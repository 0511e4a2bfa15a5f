#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/draft/capture.h"
#include "engine/draft/draft_block.h"
#include "engine/models/model.h"

namespace tandem {

// Guesses a sequence's next tokens from the hidden states of the model that it drafts for, the
// target. It keeps its context in the target's own pages or slots, so that is cached, restored and
// rolled back with them.
class EngineDrafter {
 public:
  virtual ~EngineDrafter() = default;

  // The most tokens that it guesses in one round.
  virtual int block_size() const = 0;
  // The block_size() tokens that it is given for a sequence whose last token is `anchor`.
  virtual std::vector<TokenId> Block(TokenId anchor) const = 0;

  // Runs Model::Forward of the target, and stores its own context for the rows. The drafter lies in
  // the last pipeline stage, and the others hand on the hidden states that it reads.
  virtual absl::Status Forward(const Model& target, Pass pass, std::span<const int> logit_rows,
                               Tensor logits, const DraftCapture& capture) const = 0;
  // As Model::Replay.
  virtual void Replay(const Pass& pass) const = 0;

  // Runs one round, in which each range of the pass is a Block. It begins and ends its own passes
  // on the backend, and may use `logits`, which has block_size() + 1 rows for each range. It draws
  // each range's tokens as that range's job says. The ranks other than the first only lend their
  // shards: they give no jobs, and get no drafts.
  virtual absl::StatusOr<std::vector<DraftBlock>> Propose(Pass pass, Tensor logits,
                                                          std::span<const RowJob> jobs,
                                                          const DraftCapture& capture) const = 0;
};

}  // namespace tandem
