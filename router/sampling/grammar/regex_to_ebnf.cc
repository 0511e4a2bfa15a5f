#include "router/sampling/grammar/regex_to_ebnf.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

std::string EbnfChar(int c) {
  if (c < 0x80 && absl::ascii_isalnum(c)) return {static_cast<char>(c)};
  return c <= 0xFFFF ? absl::StrFormat("\\u%04x", c) : absl::StrFormat("\\U%08x", c);
}

std::string EbnfClass(const CharSet& set) {
  std::string ranges;
  for (const auto& [low, high] : set) {
    ranges += low == high ? EbnfChar(low) : absl::StrCat(EbnfChar(low), "-", EbnfChar(high));
  }
  return absl::StrCat("[", ranges, "]");
}

// Adds the escapes of those in `characters` that a JSON string cannot hold as they are.
void AddJsonEscapes(const CharSet& characters, std::vector<std::string>& choices) {
  constexpr std::string_view kShort = "\"\\\b\f\n\r\t";
  constexpr std::string_view kLetters = "\"\\bfnrt";
  std::string letters;
  for (size_t i = 0; i < kShort.size(); ++i) {
    if (Contains(characters, kShort[i])) letters += EbnfChar(kLetters[i]);
  }
  if (!letters.empty()) choices.push_back(absl::StrCat(R"("\\" [)", letters, "]"));

  // The other control characters are written as their numbers, 00 to 1f.
  for (const int sixteens : {0, 1}) {
    std::string digits;
    for (int digit = 0; digit < 16; ++digit) {
      const int c = 16 * sixteens + digit;
      if (Contains(characters, c) && kShort.find(static_cast<char>(c)) == std::string_view::npos) {
        absl::StrAppend(&digits, absl::Hex(digit));
      }
    }
    if (digits.empty()) continue;
    choices.push_back(absl::StrCat(R"("\\u00)", sixteens, "\" [", digits, "]"));
  }
}

std::string EbnfGroup(const std::vector<std::string>& choices) {
  return absl::StrCat("(", absl::StrJoin(choices, " | "), ")");
}

std::string EbnfAtom(const RegexTerm& term, Spelling spelling) {
  if (term.is_group()) return EbnfChoices(term.choices, spelling);
  const std::vector<std::string> choices = EbnfCharacters(term.characters, spelling);
  // XGrammar is quick to repeat only a class that stands alone.
  const bool is_class = choices.size() == 1 && choices[0].starts_with('[');
  return is_class ? choices[0] : EbnfGroup(choices);
}

}  // namespace

std::string EbnfRepeat(std::string_view element, Count count) {
  if (count.max == 0) return "\"\"";
  if (count.min == 1 && count.max == 1) return std::string(element);
  if (count.max < Count::kUnbounded)
    return absl::StrCat(element, "{", count.min, ",", count.max, "}");
  if (count.min <= 1) return absl::StrCat(element, count.min == 0 ? "*" : "+");
  return absl::StrCat(element, "{", count.min, ",}");
}

std::string EbnfLiteral(std::string_view text) {
  std::string literal = "\"";
  for (const char c : text) {
    literal += static_cast<uint8_t>(c) < 0x80 ? EbnfChar(c) : std::string{c};
  }
  return literal + "\"";
}

std::vector<std::string> EbnfCharacters(const CharSet& characters, Spelling spelling) {
  std::vector<std::string> choices;
  CharSet left_out;
  if (spelling == Spelling::kJsonString) {
    AddJsonEscapes(characters, choices);
    left_out = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  } else if (spelling == Spelling::kBareString && characters != CharSet{{'<', '<'}}) {
    left_out = {{'<', '<'}};
  }
  const CharSet plain = Subtract(characters, left_out);
  if (!plain.empty()) choices.push_back(EbnfClass(plain));
  return choices;
}

std::string EbnfChoices(std::span<const std::vector<RegexTerm>> choices, Spelling spelling) {
  std::vector<std::string> sequences;
  for (const std::vector<RegexTerm>& terms : choices) {
    std::string& sequence = sequences.emplace_back(terms.empty() ? "\"\"" : "");
    for (const RegexTerm& term : terms) {
      absl::StrAppend(&sequence, " ", EbnfRepeat(EbnfAtom(term, spelling), term.repeats));
    }
  }
  return EbnfGroup(sequences);
}

absl::StatusOr<std::string> RegexToEbnf(std::string_view regex) {
  ASSIGN_OR_RETURN(std::vector<RegexBranch> branches, ParseRegex(regex));
  std::vector<std::vector<RegexTerm>> choices;
  choices.reserve(branches.size());
  for (RegexBranch& branch : branches) choices.push_back(std::move(branch.terms));
  return EbnfChoices(choices, Spelling::kPlain);
}

}  // namespace tandem
