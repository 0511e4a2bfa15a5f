#include "router/sampling/constrained_sampler.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace tandem {

std::unique_ptr<GrammarState> ConstrainedSampler::GrammarAfter(
    std::span<const TokenId> history) const {
  const std::vector<TokenId>& committed = state().output();
  if (std::ranges::mismatch(committed, history).in1 != committed.end()) return nullptr;
  std::unique_ptr<GrammarState> grammar = grammar_->Clone();
  for (const TokenId token : history.subspan(committed.size())) {
    if (!grammar->Accept(token)) return nullptr;
  }
  return grammar;
}

absl::StatusOr<ProcessedRow> ConstrainedSampler::ProcessLogits(
    std::span<const float> logits, std::span<const TokenId> history,
    std::span<const uint32_t> mask) const {
  const std::unique_ptr<GrammarState> grammar = GrammarAfter(history);
  if (grammar == nullptr) {
    return absl::InvalidArgumentError(
        "the history does not continue the committed tokens within the grammar");
  }
  std::vector<uint32_t> allowed = grammar->Mask();
  for (size_t i = 0; i < std::min(mask.size(), allowed.size()); ++i) allowed[i] &= mask[i];
  return policy_->ProcessLogits(logits, history, allowed);
}

absl::Status ConstrainedSampler::CommitToken(const Candidate& drawn, const ProcessedRow& row) {
  // The grammar cannot step back, so it moves only once the policy is sure to.
  if (row.CouldHaveGiven(drawn) && !grammar_->Accept(drawn.token)) {
    return absl::InvalidArgumentError(
        absl::StrCat("token ", drawn.token, " is not allowed by the constraint"));
  }
  return policy_->CommitToken(drawn, row);
}

int ConstrainedSampler::CountWorthDrafting(std::span<const TokenId> draft) const {
  // Most drafts fail at once, and this needs no copy.
  if (draft.empty() || grammar_->complete() || !grammar_->Allows(draft.first(1))) return 0;
  const std::unique_ptr<GrammarState> grammar = grammar_->Clone();
  int count = 0;
  while (count < draft.size() && !grammar->complete() && grammar->Accept(draft[count])) ++count;
  return count;
}

bool ConstrainedSampler::PrefixIsComplete(std::span<const TokenId> history) const {
  const std::unique_ptr<GrammarState> grammar = GrammarAfter(history);
  return grammar != nullptr && grammar->complete();
}

}  // namespace tandem
