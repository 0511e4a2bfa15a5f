#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "router/sampling/sampler.h"

namespace tandem {

// What a request's noise and prompt penalty depend on.
struct SamplerSeed {
  uint64_t seed = 0;
  uint32_t choice = 0;
  std::span<const TokenId> prompt;
};

// A policy with no grammar. Copies are independent.
class PolicySampler : public Sampler {
 public:
  absl::StatusOr<ProcessedRow> ProcessLogits(std::span<const float> logits,
                                             std::span<const TokenId> history,
                                             std::span<const uint32_t> mask = {}) const override;
  absl::Status CommitToken(const Candidate& drawn, const ProcessedRow& row) override;
  const PolicyState& state() const override { return state_; }
  void RestoreMu(double mu) override { state_.set_mu(mu); }

  const Penalties& penalties() const { return state_.settings().penalties; }
  const std::vector<TokenId>& generated_tokens() const { return state_.output(); }
  // Empties the history and restores mu. The settings stay.
  void Reset() { state_.Reset(); }

 protected:
  PolicySampler(SamplingSettings settings, const SamplerSeed& seed)
      : state_(std::move(settings), seed.prompt, seed.seed, seed.choice) {}

  PolicyState& mutable_state() { return state_; }

 private:
  PolicyState state_;
};

// Greedy, or temperature with top-k, top-p and min-p.
class FilterSampler : public PolicySampler {
 public:
  static absl::StatusOr<FilterSampler> Create(SamplingSettings settings, const SamplerSeed& seed,
                                              bool uses_checkpoint_defaults = false);

  bool uses_checkpoint_defaults() const override { return uses_checkpoint_defaults_; }
  bool supports_exact_optimistic_promotion() const override { return true; }
  std::unique_ptr<Sampler> Clone() const override { return std::make_unique<FilterSampler>(*this); }

 private:
  using PolicySampler::PolicySampler;

  bool uses_checkpoint_defaults_ = false;
};

// Mirostat V2: keeps the tokens whose surprise is at most mu, and steers mu so that the output's
// surprise averages tau.
class MirostatSampler : public PolicySampler {
 public:
  // tau 5, eta 0.1, temperature 1, no penalties, seed 0.
  MirostatSampler() : PolicySampler({.mirostat = MirostatSettings()}, {}) {}
  // Without settings.mirostat, tau and eta are the defaults.
  static absl::StatusOr<MirostatSampler> Create(SamplingSettings settings, const SamplerSeed& seed);

  float tau() const { return state().settings().mirostat->tau; }
  float eta() const { return state().settings().mirostat->eta; }
  double mu() const { return state().mu(); }
  // Commits a token that was drawn elsewhere, with a probability in (0, 1].
  absl::Status AcceptToken(TokenId token, double probability);

  bool uses_checkpoint_defaults() const override { return false; }
  // The mu of a block ahead is not known yet.
  bool supports_exact_optimistic_promotion() const override { return false; }
  std::unique_ptr<Sampler> Clone() const override {
    return std::make_unique<MirostatSampler>(*this);
  }

 private:
  using PolicySampler::PolicySampler;
};

}  // namespace tandem
