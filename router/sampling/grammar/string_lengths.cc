#include "router/sampling/grammar/string_lengths.h"

#include <algorithm>
#include <functional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "router/sampling/grammar/matcher_internals.h"

namespace tandem {
namespace {

constexpr std::string_view kRulePrefix = "tandem_length_";

bool StartsCharacter(char byte) { return (byte & 0xC0) != 0x80; }

}  // namespace

std::string LengthRuleName(Count length) {
  return absl::StrCat(kRulePrefix, length.min, "_", length.max);
}

TokenLengths::TokenLengths(const std::vector<std::string>& pieces) {
  for (TokenId token = 0; token < pieces.size(); ++token) {
    const std::string& piece = pieces[token];
    if (piece.find_first_of("\"\\") != std::string::npos) {
      quoting.emplace_back(token, piece);
    } else {
      plain.emplace_back(std::ranges::count_if(piece, StartsCharacter), token);
    }
  }
  std::ranges::sort(plain, std::greater());
}

std::optional<LengthCounter> LengthCounter::For(const xgrammar::Grammar& grammar) {
  std::vector<Count> by_rule(grammar->NumRules());
  bool any = false;
  for (int rule = 0; rule < grammar->NumRules(); ++rule) {
    const std::string_view name = grammar->GetRule(rule).name;
    if (!name.starts_with(kRulePrefix)) continue;
    // XGrammar adds a suffix when grammars that it joins share a name.
    const std::vector<std::string_view> parts =
        absl::StrSplit(name.substr(kRulePrefix.size()), '_');
    Count length;
    if (parts.size() >= 2 && absl::SimpleAtoi(parts[0], &length.min) &&
        absl::SimpleAtoi(parts[1], &length.max)) {
      by_rule[rule] = length;
      any = true;
    }
  }
  if (!any) return std::nullopt;
  LengthCounter counter;
  counter.by_rule_ = std::make_shared<const std::vector<Count>>(std::move(by_rule));
  return counter;
}

Count LengthCounter::LiveLimits(const xgrammar::GrammarMatcher& matcher) const {
  const xgrammar::EarleyParser& parser = ParserOf(matcher);
  Count limits;
  const auto apply = [&](const xgrammar::ParserState& state) {
    if (state.rule_id < 0) return;
    const Count& own = (*by_rule_)[state.rule_id];
    limits = {std::max(limits.min, own.min), std::min(limits.max, own.max)};
  };
  for (const xgrammar::ParserState& state : parser.GetLatestScanableStates()) apply(state);
  // A string may begin with a rule that other strings share.
  const auto& callers = CallersOf(parser);
  for (const auto& [rule, caller] : callers[callers.size() - 1]) apply(caller);
  return limits;
}

bool LengthCounter::Advance(xgrammar::GrammarMatcher& matcher, std::string_view piece) {
  int steps = 0;
  size_t fed = 0;
  bool fits = true;
  for (size_t i = 0; i < piece.size() && fits; ++i) {
    if (in_escape_) {
      in_escape_ = false;
    } else if (piece[i] != '"') {
      in_escape_ = piece[i] == '\\';
      characters_ += StartsCharacter(piece[i]);
      fits = characters_ <= limits_.max;
    } else {
      fits = characters_ >= limits_.min &&
             matcher.AcceptString(std::string(piece.substr(fed, i + 1 - fed)));
      steps += fits;
      fed = i + 1;
      limits_ = LiveLimits(matcher);
      characters_ = 0;
    }
  }
  if (steps > 0) matcher.Rollback(steps);
  return fits;
}

void LengthCounter::Narrow(xgrammar::GrammarMatcher& matcher, const TokenLengths& tokens,
                           std::span<uint32_t> mask) const {
  const int64_t room = limits_.max - characters_ + in_escape_;
  for (const auto& [characters, token] : tokens.plain) {
    if (characters <= room) break;
    mask[token / 32] &= ~(1U << (token % 32));
  }
  for (const auto& [token, piece] : tokens.quoting) {
    const uint32_t bit = 1U << (token % 32);
    if ((mask[token / 32] & bit) != 0 && !LengthCounter(*this).Advance(matcher, piece)) {
      mask[token / 32] &= ~bit;
    }
  }
}

}  // namespace tandem
