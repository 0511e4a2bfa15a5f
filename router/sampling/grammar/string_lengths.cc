#include "router/sampling/grammar/string_lengths.h"

#include <algorithm>
#include <array>
#include <bit>
#include <functional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "router/sampling/grammar/matcher_internals.h"

namespace tandem {
namespace {

constexpr std::string_view kRulePrefix = "tandem_length_";
// Bounds the search in a client's own grammar whose rules merely have names like ours.
constexpr size_t kMaxNodesInCharacter = 256;

bool StartsCharacter(char byte) { return (byte & 0xC0) != 0x80; }

}  // namespace

std::string LengthRuleName(const LengthRule& rule) {
  return absl::StrCat(kRulePrefix, rule.length.min, "_", rule.length.max, "_", rule.needs, "_",
                      rule.most_needs);
}

TokenLengths::TokenLengths(std::vector<std::string> token_pieces)
    : pieces(std::move(token_pieces)) {
  for (TokenId token = 0; token < pieces.size(); ++token) {
    const std::string& piece = pieces[token];
    if (piece.find_first_of("\"\\") != std::string::npos) {
      quoting.push_back(token);
    } else {
      plain.emplace_back(std::ranges::count_if(piece, StartsCharacter), token);
    }
  }
  std::ranges::sort(plain, std::greater());
}

struct LengthCounter::Rules {
  xgrammar::Grammar grammar;
  std::vector<LengthRule> by_id;
};

std::optional<LengthCounter> LengthCounter::For(const xgrammar::Grammar& grammar) {
  std::vector<LengthRule> by_rule(grammar->NumRules());
  bool any = false;
  for (int rule = 0; rule < grammar->NumRules(); ++rule) {
    const std::string_view name = grammar->GetRule(rule).name;
    if (!name.starts_with(kRulePrefix)) continue;
    // XGrammar adds a suffix when grammars that it joins share a name.
    const std::vector<std::string_view> parts =
        absl::StrSplit(name.substr(kRulePrefix.size()), '_');
    std::array<uint32_t, 4> numbers{};
    bool is_ours = parts.size() >= numbers.size();
    for (size_t i = 0; is_ours && i < numbers.size(); ++i) {
      is_ours = absl::SimpleAtoi(parts[i], &numbers[i]);
    }
    if (!is_ours) continue;
    by_rule[rule] = {{numbers[0], numbers[1]}, numbers[2], numbers[3]};
    any = any || by_rule[rule].length != Count();
  }
  if (!any) return std::nullopt;
  LengthCounter counter;
  counter.rules_ = std::make_shared<const Rules>(Rules{grammar, std::move(by_rule)});
  return counter;
}

LengthRule LengthCounter::LiveRule(const xgrammar::GrammarMatcher& matcher) const {
  const xgrammar::EarleyParser& parser = ParserOf(matcher);
  LengthRule live = {.needs = Count::kUnbounded};
  const auto limit_by = [&](const xgrammar::ParserState& state) {
    if (state.rule_id < 0) return;
    const LengthRule& own = rules_->by_id[state.rule_id];
    live.length.min = std::max(live.length.min, own.length.min);
    live.length.max = std::min(live.length.max, own.length.max);
    live.most_needs = std::max(live.most_needs, own.most_needs);
  };
  for (const xgrammar::ParserState& state : parser.GetLatestScanableStates()) {
    limit_by(state);
    live.needs = std::min(live.needs, Needs(state));
  }
  // A string may begin with a rule that other strings share.
  const auto& callers = CallersOf(parser);
  for (const auto& [rule, caller] : callers[callers.size() - 1]) limit_by(caller);
  return live;
}

int64_t LengthCounter::Needs(const xgrammar::ParserState& state) const {
  if (state.rule_id < 0) return 0;
  const LengthRule& rule = rules_->by_id[state.rule_id];
  if (rule.most_needs == 0 || (!after_backslash_ && unfinished_bytes_ == 0)) return rule.needs;
  // In the rule's automaton, the character's last bytes lead to the rules that can come next.
  int64_t fewest = rule.most_needs;
  std::vector<int> nodes = {state.element_id};
  for (size_t done = 0; done < nodes.size() && done < kMaxNodesInCharacter; ++done) {
    for (const xgrammar::FSMEdge& edge : rules_->grammar->complete_fsm.GetEdges(nodes[done])) {
      if (edge.IsRuleRef()) {
        fewest = std::min(fewest, rules_->by_id[edge.GetRefRuleId()].needs);
      } else {
        nodes.push_back(edge.target);
      }
    }
  }
  return fewest;
}

void LengthCounter::CountByte(char byte) {
  if (after_backslash_) {
    after_backslash_ = false;
    unfinished_bytes_ = byte == 'u' ? 4 : 0;
  } else if (unfinished_bytes_ > 0) {
    --unfinished_bytes_;
  } else {
    ++characters_;
    after_backslash_ = byte == '\\';
    unfinished_bytes_ = std::max(std::countl_one(static_cast<uint8_t>(byte)) - 1, 0);
  }
}

bool LengthCounter::Advance(xgrammar::GrammarMatcher& matcher, std::string_view piece) {
  int steps = 0;
  size_t fed = 0;
  const auto feed_up_to = [&](size_t end) {
    const bool accepted = matcher.AcceptString(std::string(piece.substr(fed, end - fed)));
    steps += accepted ? 1 : 0;
    fed = end;
    return accepted;
  };
  bool fits = true;
  for (size_t i = 0; i < piece.size() && fits; ++i) {
    if (piece[i] != '"' || after_backslash_) {
      CountByte(piece[i]);
      fits = characters_ <= limits_.length.max;
    } else {
      fits = characters_ >= limits_.length.min && feed_up_to(i + 1);
      limits_ = LiveRule(matcher);
      characters_ = 0;
      unfinished_bytes_ = 0;
    }
  }
  const int64_t room = limits_.length.max - characters_;
  if (fits && room < limits_.most_needs && fed < piece.size()) {
    fits = feed_up_to(piece.size()) && LiveRule(matcher).needs <= room;
  }
  if (steps > 0) matcher.Rollback(steps);
  return fits;
}

void LengthCounter::Narrow(xgrammar::GrammarMatcher& matcher, const TokenLengths& tokens,
                           std::span<uint32_t> mask) const {
  const auto check = [&](TokenId token, std::string_view piece) {
    const uint32_t bit = 1U << (token % 32);
    if ((mask[token / 32] & bit) != 0 && !LengthCounter(*this).Advance(matcher, piece)) {
      mask[token / 32] &= ~bit;
    }
  };
  const int64_t room = limits_.length.max - characters_;
  const int64_t sure_to_fit = room - limits_.most_needs;
  // The rest of an escape, at most a `u` and four digits, adds no character.
  const int64_t may_fit = room + (after_backslash_ ? 5 : unfinished_bytes_);
  for (const auto& [characters, token] : tokens.plain) {
    if (characters <= sure_to_fit) break;
    if (characters > may_fit) mask[token / 32] &= ~(1U << (token % 32));
    check(token, tokens.pieces[token]);
  }
  for (const TokenId token : tokens.quoting) check(token, tokens.pieces[token]);
}

}  // namespace tandem
