#include "proto/sampling/policy_state.h"

#include <numbers>
#include <utility>

namespace tandem {

PolicyState::PolicyState(SamplingSettings settings, std::span<const TokenId> prompt, uint64_t seed,
                         uint32_t choice)
    : settings_(std::move(settings)), noise_{seed, choice, PromptCrc(prompt)} {
  if (settings_.penalties.include_prompt && settings_.penalties.repeat != 1) {
    for (const TokenId token : prompt) {
      if (place_in_seen_.emplace(token, seen_.size()).second) seen_.push_back({token, 0});
    }
    prompt_tokens_ = seen_.size();
  }
  Reset();
}

bool PolicyState::penalizes() const {
  const Penalties& penalties = settings_.penalties;
  return penalties.repeat != 1 || penalties.frequency != 0 || penalties.presence != 0;
}

RowJob PolicyState::NextJob() const {
  return {.settings = &settings_,
          .seen = seen_,
          .mu = mu_,
          .noise = noise_,
          .index = static_cast<uint32_t>(output_.size())};
}

void PolicyState::Commit(const Candidate& drawn, const ProcessedRow& row) {
  CommitWithSurprise(drawn.token, (static_cast<double>(row.lse) - drawn.z) / std::numbers::ln2);
}

void PolicyState::CommitWithSurprise(TokenId token, double bits) {
  if (const auto& mirostat = settings_.mirostat) mu_ -= mirostat->eta * (bits - mirostat->tau);
  Append(token);
}

void PolicyState::Append(TokenId token) {
  output_.push_back(token);
  if (!penalizes()) return;
  const Penalties& penalties = settings_.penalties;
  Count(token, 1);
  if (penalties.last_n >= 0 && output_.size() > penalties.last_n) {
    Count(output_[output_.size() - 1 - penalties.last_n], -1);
  }
}

void PolicyState::Reset() {
  output_.clear();
  mu_ = settings_.mirostat ? 2.0 * settings_.mirostat->tau : 0;
  for (; seen_.size() > prompt_tokens_; seen_.pop_back()) place_in_seen_.erase(seen_.back().token);
  for (SeenToken& seen : seen_) seen.count = 0;
}

void PolicyState::Count(TokenId token, int change) {
  const auto [entry, is_new] = place_in_seen_.emplace(token, seen_.size());
  if (is_new) seen_.push_back({token, 0});
  const size_t place = entry->second;
  seen_[place].count += change;
  if (seen_[place].count > 0 || place < prompt_tokens_) return;
  seen_[place] = seen_.back();
  place_in_seen_[seen_[place].token] = place;
  seen_.pop_back();
  place_in_seen_.erase(token);
}

}  // namespace tandem
