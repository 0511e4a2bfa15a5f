#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "proto/sampling/row.h"

namespace tandem {

// All that a policy remembers between tokens. Router and worker each keep one and advance it with
// the same float32 values, so the two stay equal bit for bit. Copies are independent.
class PolicyState {
 public:
  PolicyState(SamplingSettings settings, std::span<const TokenId> prompt, uint64_t seed,
              uint32_t choice);

  const SamplingSettings& settings() const { return settings_; }
  const NoiseKey& noise() const { return noise_; }
  const std::vector<TokenId>& output() const { return output_; }
  double mu() const { return mu_; }
  void set_mu(double mu) { mu_ = mu; }
  // Whether a job's `seen` depends on the output.
  bool penalizes() const;

  // The job for the next output token. It is valid until this state changes.
  RowJob NextJob() const;

  // Appends a token drawn from `row`, and moves mu by its surprise among the row's kept tokens.
  void Commit(const Candidate& drawn, const ProcessedRow& row);
  void CommitWithSurprise(TokenId token, double bits);
  // Appends a token and leaves mu alone.
  void Append(TokenId token);
  // Forgets the output and restores mu.
  void Reset();

 private:
  void Count(TokenId token, int change);

  SamplingSettings settings_;
  NoiseKey noise_;
  std::vector<TokenId> output_;
  double mu_ = 0;
  std::vector<SeenToken> seen_;  // The first prompt_tokens_ stay even with a count of 0.
  size_t prompt_tokens_ = 0;
  std::unordered_map<TokenId, size_t> place_in_seen_;
};

}  // namespace tandem
