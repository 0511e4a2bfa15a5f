#include "router/request/drafting/ngram_drafter.h"

#include <algorithm>

namespace tandem {
namespace {

constexpr int kLongestAgreement = 32;

}  // namespace

NgramDrafter::NgramDrafter(std::span<const TokenId> prompt) : prompt_length_(prompt.size()) {
  for (const TokenId token : prompt) Append(token);
}

uint64_t NgramDrafter::Key(int end, int length) const {
  uint64_t key = length;
  for (int at = end - length; at < end; ++at) key = key * 0x9e3779b97f4a7c15 + tokens_[at] + 1;
  return key;
}

void NgramDrafter::Append(TokenId token) {
  const int end = tokens_.size();
  for (const int length : kLengths) {
    if (length <= end) ends_[Key(end, length)] = end;
  }
  source_ = source_ > 0 && tokens_[source_] == token ? source_ + 1 : 0;
  tokens_.push_back(token);
}

int NgramDrafter::Agreement(int end) const {
  int count = 0;
  while (count < std::min(end, kLongestAgreement) &&
         tokens_[end - 1 - count] == tokens_[tokens_.size() - 1 - count]) {
    ++count;
  }
  return count;
}

// A passage that is being copied stays the source unless another agrees for longer.
void NgramDrafter::Search() {
  const int end = tokens_.size();
  const int current = Agreement(source_);
  for (const int length : kLengths) {
    if (length <= current) return;
    const auto found = length <= end ? ends_.find(Key(end, length)) : ends_.end();
    if (found != ends_.end() && Agreement(found->second) > current) {
      source_ = found->second;
      return;
    }
  }
}

Proposal NgramDrafter::Propose(const Sampler& sampler, int limit) {
  const std::vector<TokenId>& output = sampler.state().output();
  while (tokens_.size() < prompt_length_ + output.size()) {
    Append(output[tokens_.size() - prompt_length_]);
  }
  Search();
  if (source_ == 0) return {};
  // A source that runs into the end goes round again, as a repeating text would.
  const int period = static_cast<int>(tokens_.size()) - source_;
  Proposal proposal = {.matched = Agreement(source_)};
  for (int i = 0; i < std::min<int>(kMostTokens, limit - output.size()); ++i) {
    proposal.tokens.push_back(tokens_[source_ + i % period]);
  }
  return proposal;
}

}  // namespace tandem
