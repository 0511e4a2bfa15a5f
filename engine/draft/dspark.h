#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/draft/markov_head.h"
#include "engine/layers/vocabulary.h"

namespace tandem {

// A DSpark drafter of either form; docs/speculation.md has its equations. Its context lies in the
// target's own pages or slots, so it is cached, restored and rolled back with them.
class Dspark {
 public:
  using Blocks = MarkovHead::Blocks;

  // Adds its state and scratch to `sizes`, which start as the target's.
  static absl::StatusOr<Dspark> Load(const ModelSource& source, const Model& target,
                                     DraftCapture capture, ModelSizes& sizes);

  // Runs the target's pass, and stores the context of its rows.
  absl::Status Follow(const Model& target, Pass pass, std::span<const int> logit_rows,
                      Tensor logits) const;
  void Replay(const Pass& pass) const { form_.backbone->Replay(pass); }

  // The tokens of a round's rows.
  std::vector<TokenId> Block(TokenId anchor) const;
  // Each range of the pass is a block. The results lie in its scratch and in `logits`, which must
  // have a row to spare for each block.
  absl::StatusOr<Blocks> RunBlocks(Pass& pass, Tensor logits) const;
  absl::StatusOr<std::vector<DraftBlock>> Choose(const Pass& pass, const Blocks& blocks,
                                                 std::span<const DraftRequest> requests) const {
    return head_.Choose(pass, blocks, requests, capture_);
  }

 private:
  absl::Status LoadEnds(const ModelSource& source);
  absl::Status LoadMean(WeightLoader& loader, int streams);
  // Copies the output of a layer to its places in `taps`.
  void Tap(int layer, Tensor output, Tensor mean, Tensor taps, Backend& backend) const;

  DsparkConfig config_;
  DsparkForm form_;
  DraftCapture capture_;
  Vector mean_logits_;
  Linear projection_;
  RmsNorm context_norm_;
  Vocabulary vocabulary_;
  RmsNorm norm_;
  MarkovHead head_;
};

// Returns `target` with the drafter in `source` as its Model::drafter.
absl::StatusOr<std::unique_ptr<Model>> AttachDspark(std::unique_ptr<Model> target,
                                                    const ModelSource& source,
                                                    const DraftCapture& capture);

}  // namespace tandem
