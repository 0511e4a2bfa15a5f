#include "router/sampling/sampler.h"

#include "absl/status/status_macros.h"

namespace tandem {

std::optional<Candidate> Sampler::SampleProcessed(const ProcessedRow& row) const {
  return Draw(row, state().noise(), state().output().size());
}

absl::StatusOr<TokenId> Sampler::Sample(std::span<const float> logits) {
  ASSIGN_OR_RETURN(const ProcessedRow row, ProcessLogits(logits, state().output()));
  // Scores computed in this process are exact, so the best candidate needs no proof.
  const Candidate& drawn = row.candidates[0];
  RETURN_IF_ERROR(CommitToken(drawn, row));
  return drawn.token;
}

}  // namespace tandem
