#include "proto/sampling/row.h"

namespace tandem {

const char* Describe(RowFault fault) {
  switch (fault) {
    case RowFault::kNotFinite:
      return "a logit is NaN or infinite, in the model's output or after logit_bias and penalties";
    case RowFault::kNothingAllowed:
      return "no token is allowed at this position";
    default:
      return "no fault";
  }
}

std::optional<Candidate> Draw(const ProcessedRow& row, const NoiseKey& noise, uint32_t index,
                              double tolerance) {
  std::optional<Candidate> winner;
  double best = kMinusInfinity;
  for (const Candidate& candidate : row.candidates) {
    const double score = candidate.z + Gumbel(noise, index, candidate.token);
    if (score > best || (winner && score == best && candidate.token < winner->token)) {
      winner = candidate;
      best = score;
    }
  }
  return best > row.bound + tolerance ? winner : std::nullopt;
}

}  // namespace tandem
