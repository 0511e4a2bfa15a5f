#pragma once

// What is asked of one row of logits, what comes back, and the draw from it.

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "proto/sampling/noise.h"
#include "proto/sampling/sampling_settings.h"
#include "proto/sampling/token.h"

namespace tandem {

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();
inline constexpr int kDefaultCandidates = 4;
inline constexpr int kMaxTopLogprobs = 20;
// How far a backend's noisy scores may lie from the exact ones.
inline constexpr double kScoreTolerance = 0x1p-10;

// A token that penalties apply to. A count of 0 means that it is only in the prompt.
struct SeenToken {
  TokenId token;
  int count;
};

// Borrows everything that it points to.
struct RowJob {
  // Null only scores `given` under the raw distribution.
  const SamplingSettings* settings = nullptr;
  std::span<const SeenToken> seen;
  std::span<const uint32_t> mask;  // Bit t allows token t. Empty allows all.
  double mu = 0;                   // Mirostat's cutoff in bits.
  NoiseKey noise;
  uint32_t index = 0;  // Of the output token that the row decides.
  int candidates = kDefaultCandidates;
  std::optional<TokenId> given;     // Report this token and draw no candidates.
  std::optional<int> top_logprobs;  // If set, raw log probabilities are computed.
  // These two count only with top_logprobs.
  bool sampled_top = false;  // With settings: `top` and `rank` are under the processed logits.
  bool ranks = false;        // Compute `rank`.
};

struct Candidate {
  TokenId token = 0;
  float z = 0;        // Processed logit, at most 0. -inf for a given token that was not kept.
  float logprob = 0;  // Under the raw distribution, if asked for.

  bool operator==(const Candidate&) const = default;
};

struct TokenLogprob {
  TokenId token = 0;
  float logprob = 0;

  bool operator==(const TokenLogprob&) const = default;
};

enum class RowFault { kNone, kNotFinite, kNothingAllowed };

struct ProcessedRow {
  RowFault fault = RowFault::kNone;
  std::vector<Candidate> candidates;  // The kept tokens with the best noisy scores, best first.
  float lse = 0;                      // ln of the sum of exp(z) over all kept tokens.
  double bound = kMinusInfinity;      // The best noisy score left out.
  // The likeliest tokens, the lowest id first on ties. They are under the raw distribution, or with
  // RowJob::sampled_top under the one that is drawn from, and then only kept tokens are listed.
  std::vector<TokenLogprob> top;
  // The first candidate's place in that order, from 1. It is 0 if its probability is 0.
  int rank = 0;

  // Whether the token's probability, exp(z - lse), is above 0 and at most 1.
  bool CouldHaveGiven(const Candidate& token) const {
    return token.z - lse <= 0 && token.z - lse > kMinusInfinity;
  }
  bool operator==(const ProcessedRow&) const = default;
};

const char* Describe(RowFault fault);

// The candidate with the largest z plus noise, the lowest id on ties. Empty if the row does not
// prove that no omitted token could win; more candidates are needed then.
std::optional<Candidate> Draw(const ProcessedRow& row, const NoiseKey& noise, uint32_t index,
                              double tolerance = kScoreTolerance);

}  // namespace tandem
