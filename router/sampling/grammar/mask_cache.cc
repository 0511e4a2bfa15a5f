#include "router/sampling/grammar/mask_cache.h"

#include <algorithm>
#include <utility>

#include "router/sampling/grammar/matcher_internals.h"

namespace tandem {
namespace {

// A configuration with more states than this is unlikely to come again.
constexpr int kMaxStates = 256;
constexpr int64_t kEndOfList = -2;

// The live states and, in turn, the states that wait for each rule in progress. Those rules are
// numbered as they are met, so the key is the same wherever in the output they began.
std::optional<std::vector<int64_t>> Configuration(int64_t grammar,
                                                  const xgrammar::EarleyParser& parser) {
  std::vector<int64_t> key = {grammar};
  std::vector<std::pair<int32_t, int32_t>> in_progress;  // A rule and its first byte.
  int states = 0;
  const auto add = [&](const xgrammar::ParserState& state) {
    int64_t number = -1;
    if (state.rule_start_pos != xgrammar::ParserState::kNoPrevInputPos) {
      const std::pair rule(state.rule_id, state.rule_start_pos);
      number = std::ranges::find(in_progress, rule) - in_progress.begin();
      if (number == in_progress.size()) in_progress.push_back(rule);
    }
    key.insert(key.end(), {number, state.rule_id, state.sequence_id, state.element_id,
                           state.sub_element_id, state.repeat_count, state.partial_codepoint});
    return ++states <= kMaxStates;
  };
  if (!std::ranges::all_of(parser.GetLatestScanableStates(), add)) return std::nullopt;
  for (size_t done = 0; done < in_progress.size();) {
    const auto [rule, start] = in_progress[done++];
    key.push_back(kEndOfList);
    for (const auto& [callee, caller] : CallersOf(parser)[start]) {
      if (callee == rule && !add(caller)) return std::nullopt;
    }
  }
  return key;
}

}  // namespace

std::optional<int64_t> MaskCache::Register(const xgrammar::Grammar& grammar) {
  for (int index = 0; index < grammar->NumRules(); ++index) {
    const auto& rule = grammar->GetRule(index);
    if (rule.is_lazy || rule.max_tokens >= 0 || rule.max_chars >= 0) return std::nullopt;
  }
  return ++grammars_;
}

MaskCache::Mask MaskCache::Get(int64_t grammar, const xgrammar::GrammarMatcher& matcher,
                               absl::FunctionRef<Mask()> compute) {
  std::optional<Key> key = Configuration(grammar, ParserOf(matcher));
  if (!key) return compute();
  {
    const MutexLock lock(mutex_);
    if (const auto found = entries_.find(*key); found != entries_.end()) {
      recent_.splice(recent_.end(), recent_, found->second.place);
      return found->second.mask;
    }
  }
  Mask mask = compute();
  if (StepLimit::exceeded()) return mask;
  const size_t bytes = mask.size() * sizeof(mask[0]) + key->capacity() * sizeof((*key)[0]);

  const MutexLock lock(mutex_);
  const auto [entry, is_new] = entries_.try_emplace(*std::move(key), mask, bytes);
  if (!is_new) return mask;
  entry->second.place = recent_.insert(recent_.end(), &entry->first);
  bytes_ += bytes;
  while (bytes_ > max_bytes_) {
    bytes_ -= entries_.extract(*recent_.front()).mapped().bytes;
    recent_.pop_front();
  }
  return mask;
}

}  // namespace tandem
