#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/contract/token.h"
#include "router/sampling/grammar/regex_to_ebnf.h"

// Enforces minLength and maxLength by counting. Spelled out in a grammar, a length would cost a
// pass over the vocabulary for each character. So the grammar has one rule for the inside and
// closing quote of such a string, whose name carries the limits, and the counter narrows its masks.

namespace xgrammar {
class Grammar;
class GrammarMatcher;
}  // namespace xgrammar

namespace tandem {

// A suffix that begins with an underscore may be added.
std::string LengthRuleName(Count length);

// What a LengthCounter needs to know of a vocabulary.
struct TokenLengths {
  explicit TokenLengths(const std::vector<std::string>& pieces);

  std::vector<std::pair<int, TokenId>> plain;            // Characters and token, longest first.
  std::vector<std::pair<TokenId, std::string>> quoting;  // Those with a quote or a backslash.
};

// Follows one output, beside its matcher. Every method leaves the matcher as it found it.
class LengthCounter {
 public:
  // Nothing if the grammar limits no string.
  static std::optional<LengthCounter> For(const xgrammar::Grammar& grammar);

  // Returns false, and is then of no further use, if `piece` breaks a limit.
  [[nodiscard]] bool Advance(xgrammar::GrammarMatcher& matcher, std::string_view piece);

  // Clears the tokens that would break a limit.
  void Narrow(xgrammar::GrammarMatcher& matcher, const TokenLengths& tokens,
              std::span<uint32_t> mask) const;

 private:
  // The strictest limits of the strings that the matcher may be in.
  Count LiveLimits(const xgrammar::GrammarMatcher& matcher) const;

  std::shared_ptr<const std::vector<Count>> by_rule_;
  Count limits_;
  int64_t characters_ = 0;  // Since the last quote.
  bool in_escape_ = false;
};

}  // namespace tandem
