#include "router/request/drafting/draft_feed.h"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

// No new draft is sent while the worker's last one has this many good tokens left. That is enough
// for about two of its longest verifications.
constexpr int kEnoughAhead = 20;
// A proposal that matches fewer committed tokens than this gives way to the next drafter's.
constexpr int kConvincingMatch = 4;
// A drafter that has once taken this long is not waited for again.
constexpr std::chrono::milliseconds kLongestWait(500);

}  // namespace

std::optional<v1::Draft> DraftFeed::Next(const Sampler& sampler,
                                         const ConstrainedSampler* constrained, int limit) {
  Proposal best;
  Drafter* source = nullptr;
  bool more_coming = false;
  for (const std::shared_ptr<Drafter>& drafter : drafters_) {
    Proposal proposal = drafter->Propose(sampler, limit);
    more_coming |= proposal.more_coming;
    if (!proposal.tokens.empty() && (best.tokens.empty() || best.matched < kConvincingMatch)) {
      best = std::move(proposal);
      source = drafter.get();
    }
  }
  NoteWait(more_coming);
  const std::vector<TokenId>& output = sampler.state().output();
  if (best.tokens.empty() || AddsNothing(best, output)) return std::nullopt;
  source_ = source;
  sent_.set_first(output.size());
  sent_.mutable_tokens()->Assign(best.tokens.begin(), best.tokens.end());
  sent_.set_matched(best.matched);
  v1::Draft draft = sent_;
  if (constrained != nullptr) {
    draft.mutable_tokens()->Truncate(constrained->CountWorthDrafting(best.tokens));
  }
  return draft.tokens().empty() ? std::nullopt : std::optional(std::move(draft));
}

bool DraftFeed::AddsNothing(const Proposal& proposal, const std::vector<TokenId>& output) const {
  const auto& sent = sent_.tokens();
  // `ahead` is where the part of the last draft begins that lies beyond the output.
  const auto [ahead, last] =
      std::mismatch(sent.begin(), sent.end(), output.begin() + sent_.first(), output.end());
  if (last != output.end()) return false;  // The last draft was wrong, or is used up.
  const int shared =
      std::mismatch(ahead, sent.end(), proposal.tokens.begin(), proposal.tokens.end()).first -
      ahead;
  return shared >= std::min<int>(proposal.tokens.size(), kEnoughAhead);
}

void DraftFeed::NoteWait(bool waiting) {
  if (!waiting) {
    waiting_since_.reset();
  } else if (!waiting_since_) {
    waiting_since_ = Clock::now();
  } else if (Clock::now() - *waiting_since_ > kLongestWait) {
    slow_ = true;
  }
}

}  // namespace tandem
