#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "proto/sampling/token.h"
#include "router/sampling/grammar/regex_syntax.h"

// Enforces minLength and maxLength by counting. Spelled out in a grammar, a length would cost a
// pass over the vocabulary for each character. So the grammar has one rule for the inside and
// closing quote of such a string, whose name carries the limits, and the counter narrows its masks.

namespace xgrammar {
class Grammar;
class GrammarMatcher;
struct ParserState;
}  // namespace xgrammar

namespace tandem {

// What the name of such a rule carries.
struct LengthRule {
  Count length;
  // For a state of a pattern: the fewest characters that the string still needs, and the most that
  // it needs in any state. Room is kept for them, so that the maximum never cuts a match short.
  int64_t needs = 0;
  int64_t most_needs = 0;
};

// A suffix that begins with an underscore may be added.
std::string LengthRuleName(const LengthRule& rule);

// What a LengthCounter needs to know of a vocabulary.
struct TokenLengths {
  explicit TokenLengths(std::vector<std::string> token_pieces);

  std::vector<std::string> pieces;  // By token.
  // All other tokens, as (characters, token), longest first.
  std::vector<std::pair<int, TokenId>> plain;
  std::vector<TokenId> quoting;  // The tokens that contain a quote or a backslash.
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
  struct Rules;

  // The strictest limits of the strings that the matcher may be in, and the least that one needs.
  LengthRule LiveRule(const xgrammar::GrammarMatcher& matcher) const;
  // The fewest characters that the string needs after the one that `state` is inside, if it is.
  int64_t Needs(const xgrammar::ParserState& state) const;
  // Takes a byte that is not a string's first or last.
  void CountByte(char byte);

  std::shared_ptr<const Rules> rules_;
  LengthRule limits_;       // The limits that held at the last quote.
  int64_t characters_ = 0;  // The characters since the last quote.
  bool after_backslash_ = false;
  int unfinished_bytes_ = 0;  // What the last character lacks: UTF-8's later bytes, or hex digits.
};

}  // namespace tandem
