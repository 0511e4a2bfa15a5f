#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "router/sampling/grammar/grammar.h"
#include "router/sampling/sampler.h"

namespace tandem {

// Masks by a grammar, then applies any policy. A commit advances both or neither.
class ConstrainedSampler : public Sampler {
 public:
  // Both must be at the same point of the output.
  ConstrainedSampler(std::unique_ptr<Sampler> policy, std::unique_ptr<GrammarState> grammar)
      : policy_(std::move(policy)), grammar_(std::move(grammar)) {}

  // The tokens allowed next. This may take milliseconds.
  std::vector<uint32_t> NextMask() { return grammar_->Mask(); }

  // Why the output cannot go on, if the grammar has passed its limit. Ask after NextMask.
  absl::Status status() const { return grammar_->status(); }

  // A copy of the grammar's state, to look ahead with.
  std::unique_ptr<GrammarState> CloneGrammar() const { return grammar_->Clone(); }

  // How many of a draft's first tokens the grammar allows. They end where it is complete.
  int CountWorthDrafting(std::span<const TokenId> draft) const;

  // `history` must begin with the committed tokens.
  absl::StatusOr<ProcessedRow> ProcessLogits(std::span<const float> logits,
                                             std::span<const TokenId> history,
                                             std::span<const uint32_t> mask = {}) const override;
  absl::Status CommitToken(const Candidate& drawn, const ProcessedRow& row) override;

  bool uses_checkpoint_defaults() const override { return policy_->uses_checkpoint_defaults(); }
  bool supports_exact_optimistic_promotion() const override {
    return policy_->supports_exact_optimistic_promotion();
  }
  bool grammar_is_complete() const override { return grammar_->complete(); }
  bool PrefixIsComplete(std::span<const TokenId> history) const override;

  const PolicyState& state() const override { return policy_->state(); }
  void RestoreMu(double mu) override { policy_->RestoreMu(mu); }
  std::unique_ptr<Sampler> Clone() const override {
    return std::make_unique<ConstrainedSampler>(policy_->Clone(), grammar_->Clone());
  }

 private:
  // Null if the grammar does not allow `history`.
  std::unique_ptr<GrammarState> GrammarAfter(std::span<const TokenId> history) const;

  std::unique_ptr<Sampler> policy_;
  std::unique_ptr<GrammarState> grammar_;
};

}  // namespace tandem
