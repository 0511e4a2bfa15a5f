#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "proto/sampling/row.h"

namespace tandem {

// The tokens that a drafter with a narrow head can propose.
class ReducedVocabulary {
 public:
  static absl::StatusOr<ReducedVocabulary> Load(WeightLoader& loader, int size, int target_size);

  // Draws from `logits`, one for each of its tokens, as `job` would from a whole row in which the
  // others were impossible. The job and the result are in the target's ids.
  std::optional<TokenId> Draw(std::span<const float> logits, const RowJob& job) const;

 private:
  std::vector<TokenId> to_target_;
  std::vector<int> from_target_;  // -1 for a token that is left out.
};

}  // namespace tandem
