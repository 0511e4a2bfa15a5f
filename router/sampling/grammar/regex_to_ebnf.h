#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "router/sampling/grammar/regex_syntax.h"

namespace tandem {

// How the characters of a match are written in the output.
enum class Spelling {
  kPlain,
  kJsonString,  // With JSON's escapes.
  kBareString,  // Plainly, but the string ends at a `<`, so no class of characters matches one.
};

// EBNF for the group `element`, `count` times over.
std::string EbnfRepeat(std::string_view element, Count count);

// EBNF for exactly this UTF-8 text.
std::string EbnfLiteral(std::string_view text);

// EBNF sequences, one of which matches any character of `characters`.
std::vector<std::string> EbnfCharacters(const CharSet& characters, Spelling spelling);

// An EBNF group for the texts that one of `choices` matches whole.
std::string EbnfChoices(std::span<const std::vector<RegexTerm>> choices, Spelling spelling);

// An EBNF group for the texts that `regex` matches whole.
absl::StatusOr<std::string> RegexToEbnf(std::string_view regex);

}  // namespace tandem
