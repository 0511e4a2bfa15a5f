#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/draft/draft_block.h"
#include "engine/draft/dspark/backbone.h"
#include "engine/draft/dspark/dspark_config.h"
#include "engine/draft/dspark/reduced_vocabulary.h"
#include "engine/layers/linear.h"

namespace tandem {

// The sequential end of DSpark. The backbone guesses a block's places all at once; this biases each
// place by the token drawn for the one before, and says how sure it is. It uses no other rank.
class MarkovHead {
 public:
  // For each place in a block, a row for each sequence.
  struct Blocks {
    Tensor hidden;
    Tensor logits;
    Tensor spare_logits;  // [sequences, logits.columns]
  };

  static absl::StatusOr<MarkovHead> Load(WeightLoader& loader, const DsparkConfig& config,
                                         const DsparkForm& form);

  // Each range of the pass is a block, and has a job.
  absl::StatusOr<std::vector<DraftBlock>> Choose(Pass pass, const Blocks& blocks,
                                                 std::span<const RowJob> first_jobs,
                                                 const DraftCapture& capture) const;

 private:
  // Adds the bias to `logits`, and returns the confidence logits, if it has that head.
  Tensor AddBias(Pass& pass, Tensor hidden, std::span<const TokenId> previous, Tensor logits,
                 Tensor bias, const DraftCapture& capture) const;
  absl::StatusOr<std::vector<std::optional<TokenId>>> Draw(Backend& backend, Tensor logits,
                                                           std::span<const RowJob> jobs) const;

  int hidden_ = 0;
  int rank_ = 0;
  bool confidence_reads_markov_ = false;
  std::unique_ptr<Matrix> embedding_;  // [target's tokens, rank]
  std::unique_ptr<Matrix> to_bias_;    // [draft tokens, rank]
  std::optional<Linear> gate_;
  std::optional<Linear> confidence_;
  std::optional<ReducedVocabulary> reduced_;
};

}  // namespace tandem
