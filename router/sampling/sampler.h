#pragma once

#include <memory>
#include <optional>
#include <span>

#include "absl/status/statusor.h"
#include "proto/sampling/policy_state.h"

namespace tandem {

// A request's sampling policy, with the authoritative copy of its state. One thread at a time.
class Sampler {
 public:
  virtual ~Sampler() = default;

  // Masks, penalises, scales and truncates the logits that follow the output `history`, which may
  // go beyond the committed tokens. A worker computes the same bits from state(). An empty `mask`
  // allows every token.
  virtual absl::StatusOr<ProcessedRow> ProcessLogits(std::span<const float> logits,
                                                     std::span<const TokenId> history,
                                                     std::span<const uint32_t> mask = {}) const = 0;
  // Draws the next token from a processed row. Empty if the row has too few candidates to tell.
  std::optional<Candidate> SampleProcessed(const ProcessedRow& row) const;
  // The only one of the three steps that changes state. On failure it changes nothing.
  virtual absl::Status CommitToken(const Candidate& drawn, const ProcessedRow& row) = 0;
  // The three steps in turn.
  absl::StatusOr<TokenId> Sample(std::span<const float> logits);

  // Whether unset fields took the checkpoint's values.
  virtual bool uses_checkpoint_defaults() const = 0;
  // Whether drafting depends only on logits, history, settings and position, so that a block
  // drafted ahead of a commit is the one that would be drafted after it.
  virtual bool supports_exact_optimistic_promotion() const = 0;
  // Whether the committed output finishes the grammar. False without one.
  virtual bool grammar_is_complete() const { return false; }
  // The same for an output that goes beyond the committed tokens.
  virtual bool PrefixIsComplete(std::span<const TokenId> /*history*/) const { return false; }

  virtual const PolicyState& state() const = 0;
  // For an output that was replayed without its logits, once those have been scored.
  virtual void RestoreMu(double mu) = 0;
  virtual std::unique_ptr<Sampler> Clone() const = 0;
};

}  // namespace tandem
