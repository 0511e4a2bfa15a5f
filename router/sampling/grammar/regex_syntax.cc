#include "router/sampling/grammar/regex_syntax.h"

#include <utf8proc.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace tandem {
namespace {

constexpr int kLastCodePoint = 0x10FFFF;
constexpr int kMaxGroupDepth = 64;

// The result is sorted, and its ranges do not touch.
CharSet Complement(CharSet set) {
  std::ranges::sort(set);
  CharSet rest;
  int next = 0;
  for (const auto& [low, high] : set) {
    if (low > next) rest.emplace_back(next, low - 1);
    next = std::max(next, high + 1);
  }
  if (next <= kLastCodePoint) rest.emplace_back(next, kLastCodePoint);
  return rest;
}

// Python's \d.
CharSet DecimalDigits() {
  constexpr int kLastDigit = 0x1FFFF;  // Later planes hold no digits.
  CharSet digits;
  for (int c = 0; c <= kLastDigit; ++c) {
    if (utf8proc_category(c) == UTF8PROC_CATEGORY_ND) digits.emplace_back(c, c);
  }
  return Subtract(digits, {});
}

// What \d, \w or \s matches in both dialects or, if `either`, in at least one.
CharSet Shorthand(char letter, bool either) {
  if (letter == 's') {
    if (!either) return {{'\t', '\r'}, {' ', ' '}};
    return {{'\t', '\r'},     {0x1C, ' '},      {0x85, 0x85},     {0xA0, 0xA0},
            {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
            {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  }
  if (letter == 'd' && either) return DecimalDigits();
  CharSet set = {{'0', '9'}};
  if (letter == 'w') set.insert(set.end(), {{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  if (either) set.emplace_back(0x80, kLastCodePoint);
  return set;
}

int64_t Saturate(int64_t count) { return std::min(count, Count::kUnbounded); }

class RegexParser {
 public:
  RegexParser(std::string_view regex, RegexReading reading)
      : regex_(regex), approximate_(reading == RegexReading::kApproximate), rest_(regex) {}

  absl::StatusOr<std::vector<RegexBranch>> Parse() {
    ASSIGN_OR_RETURN(std::vector<RegexBranch> branches, Alternatives(0));
    if (!rest_.empty()) return Error("unmatched )");
    return branches;
  }

 private:
  absl::Status Error(std::string_view what) const {
    return absl::InvalidArgumentError(
        absl::StrCat(what, " (near byte ", regex_.size() - rest_.size(), ")"));
  }

  bool Eat(std::string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }

  bool AtSequenceEnd() const { return rest_.empty() || rest_[0] == '|' || rest_[0] == ')'; }

  absl::StatusOr<std::vector<RegexBranch>> Alternatives(int depth) {
    if (depth > kMaxGroupDepth) {
      return Error(absl::StrCat("groups are nested deeper than ", kMaxGroupDepth));
    }
    std::vector<RegexBranch> branches;
    do {
      ASSIGN_OR_RETURN(branches.emplace_back(), Sequence(depth));
    } while (Eat("|"));
    return branches;
  }

  absl::StatusOr<RegexBranch> Sequence(int depth) {
    RegexBranch branch = {.at_start = depth == 0 && Eat("^")};
    while (!AtSequenceEnd()) {
      ASSIGN_OR_RETURN(const bool skipped, SkipAssertion(depth));
      if (skipped) continue;
      if (depth == 0 && Eat("$")) {
        if (!AtSequenceEnd()) return Error("$ is supported only at the end");
        branch.at_end = true;
        break;
      }
      ASSIGN_OR_RETURN(RegexTerm term, Atom(depth));
      ASSIGN_OR_RETURN(term.repeats, Quantifier());
      branch.terms.push_back(std::move(term));
    }
    if (depth == 0) {
      branch.at_start |= std::exchange(skipped_start_, false);
      branch.at_end |= std::exchange(skipped_end_, false);
    }
    return branch;
  }

  bool EatLookaround() { return Eat("(?=") || Eat("(?!") || Eat("(?<=") || Eat("(?<!"); }

  // In an approximate reading, passes over one item that takes no character.
  absl::StatusOr<bool> SkipAssertion(int depth) {
    if (!approximate_) return false;
    if (Eat("^") || Eat("\\A")) {
      skipped_start_ = true;
    } else if (Eat("$") || Eat("\\Z") || Eat("\\z")) {
      skipped_end_ = true;
    } else if (EatLookaround()) {
      const std::pair anchors(skipped_start_, skipped_end_);
      RETURN_IF_ERROR(Group(depth + 1).status());
      std::tie(skipped_start_, skipped_end_) = anchors;
    } else {
      return Eat("\\b") || Eat("\\B");
    }
    return true;
  }

  absl::StatusOr<RegexTerm> Atom(int depth) {
    if (EatLookaround()) return Error("lookahead and lookbehind are not supported");
    if (Eat("(")) return Group(depth + 1);
    if (Eat(".")) return OneOf(Complement({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    if (rest_[0] == '^' || rest_[0] == '$') {
      return Error("^ and $ are supported only at the ends, outside groups");
    }
    if (std::string_view("*+?").find(rest_[0]) != std::string_view::npos || AtBraces()) {
      return Error("nothing to repeat");
    }
    ASSIGN_OR_RETURN(const CharSet set, Eat("[") ? Class() : Character(/*negated=*/false));
    return OneOf(set);
  }

  absl::StatusOr<RegexTerm> Group(int depth) {
    if (Eat("?<") || Eat("?P<")) {
      while (!rest_.empty() && (absl::ascii_isalnum(rest_[0]) || rest_[0] == '_')) {
        rest_.remove_prefix(1);
      }
      if (!Eat(">")) return Error("malformed group name");
    } else if (!Eat("?:") && Eat("?")) {
      return Error("flags and other (? groups are not supported");
    }
    ASSIGN_OR_RETURN(std::vector<RegexBranch> branches, Alternatives(depth));
    if (!Eat(")")) return Error("unclosed (");
    RegexTerm group;
    for (RegexBranch& branch : branches) group.choices.push_back(std::move(branch.terms));
    return group;
  }

  bool AtBraces() const {
    return rest_.size() > 1 && rest_[0] == '{' &&
           (absl::ascii_isdigit(rest_[1]) || rest_[1] == ',');
  }

  std::optional<int64_t> Number() {
    if (rest_.empty() || !absl::ascii_isdigit(rest_[0])) return std::nullopt;
    int64_t number = 0;
    for (; !rest_.empty() && absl::ascii_isdigit(rest_[0]); rest_.remove_prefix(1)) {
      number = Saturate(number * 10 + (rest_[0] - '0'));
    }
    return number;
  }

  absl::StatusOr<Count> Quantifier() {
    Count count;
    if (Eat("+")) {
      count.min = 1;
    } else if (Eat("?")) {
      count.max = 1;
    } else if (AtBraces() && Eat("{")) {
      count.min = Number().value_or(0);
      count.max = Eat(",") ? Number().value_or(Count::kUnbounded) : count.min;
      if (!Eat("}") || count.min > count.max || count.min == Count::kUnbounded) {
        return Error("malformed repetition count");
      }
    } else if (!Eat("*")) {
      return Count{1, 1};
    }
    Eat("?");  // Laziness does not change what matches whole.
    return count;
  }

  absl::StatusOr<CharSet> Class() {
    const bool negated = Eat("^");
    if (rest_.starts_with("]")) return Error("empty character class; write \\] for a bracket");
    CharSet set;
    while (!Eat("]")) {
      if (rest_.empty()) return Error("unclosed [");
      ASSIGN_OR_RETURN(CharSet item, Character(negated));
      if (rest_.size() > 1 && rest_[1] != ']' && Eat("-")) {
        ASSIGN_OR_RETURN(const CharSet last, Character(negated));
        const auto single = [](const CharSet& s) {
          return s.size() == 1 && s[0].first == s[0].second;
        };
        const bool is_range = single(item) && single(last);
        if (is_range ? item[0] > last[0] : !approximate_) return Error("malformed range");
        if (is_range) {
          item[0].second = last[0].first;
        } else {  // As in [\w-.], where ECMAScript takes the hyphen as itself.
          item.emplace_back('-', '-');
          item.insert(item.end(), last.begin(), last.end());
        }
      }
      set.insert(set.end(), item.begin(), item.end());
    }
    return negated ? Complement(std::move(set)) : set;
  }

  // A character or an escape. `negated` says that the set will be complemented.
  absl::StatusOr<CharSet> Character(bool negated) {
    const bool escaped = Eat("\\");
    if (rest_.empty()) return Error("unfinished escape");
    int32_t c = 0;
    const auto size =
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(rest_.data()), rest_.size(), &c);
    if (size < 0) return Error("invalid UTF-8");
    rest_.remove_prefix(size);
    if (!escaped || c >= 0x80 || !absl::ascii_isalnum(c)) return CharSet{{c, c}};

    const char letter = c;
    if (letter == 'd' || letter == 'w' || letter == 's') return Shorthand(letter, negated);
    if (letter == 'D' || letter == 'W' || letter == 'S') {
      return Complement(Shorthand(absl::ascii_tolower(letter), !negated));
    }
    if (const size_t at = std::string_view("tnvfr").find(letter); at != std::string_view::npos) {
      c = '\t' + at;
    } else if (letter == 'x' || letter == 'u') {
      const size_t digits = letter == 'x' ? 2 : 4;
      const std::string_view hex = rest_.substr(0, digits);
      if (hex.size() < digits || !std::ranges::all_of(hex, absl::ascii_isxdigit) ||
          !absl::SimpleHexAtoi(hex, &c)) {
        return Error(absl::StrFormat("\\%c needs %d hexadecimal digits", letter, digits));
      }
      rest_.remove_prefix(digits);
    } else {
      return Error(absl::StrFormat("\\%c is not supported", letter));
    }
    return CharSet{{c, c}};
  }

  absl::StatusOr<RegexTerm> OneOf(const CharSet& wanted) const {
    RegexTerm term = {.characters = Subtract(wanted, Complement(AnyCharacter()))};
    if (term.characters.empty()) return Error("matches no character that can be generated");
    return term;
  }

  const std::string_view regex_;
  const bool approximate_;
  std::string_view rest_;
  // The anchors that SkipAssertion has met in the outermost branch.
  bool skipped_start_ = false;
  bool skipped_end_ = false;
};

}  // namespace

CharSet AnyCharacter() { return {{0, 0xD7FF}, {0xE000, kLastCodePoint}}; }

CharSet Subtract(const CharSet& set, const CharSet& removed) {
  CharSet outside = Complement(set);
  outside.insert(outside.end(), removed.begin(), removed.end());
  return Complement(std::move(outside));
}

bool Contains(const CharSet& set, int code_point) {
  return std::ranges::any_of(set, [&](const std::pair<int, int>& range) {
    return range.first <= code_point && code_point <= range.second;
  });
}

absl::StatusOr<std::vector<RegexBranch>> ParseRegex(std::string_view regex, RegexReading reading) {
  return RegexParser(regex, reading).Parse();
}

Count LengthOfOne(const RegexTerm& term) {
  if (!term.is_group()) return {1, 1};
  Count length = {Count::kUnbounded, 0};
  for (const std::vector<RegexTerm>& choice : term.choices) {
    const Count own = Length(choice);
    length = {std::min(length.min, own.min), std::max(length.max, own.max)};
  }
  return length;
}

Count Length(std::span<const RegexTerm> terms) {
  Count length = {0, 0};
  for (const RegexTerm& term : terms) {
    const Count one = LengthOfOne(term);
    length.min = Saturate(length.min + one.min * term.repeats.min);
    length.max = Saturate(length.max + one.max * term.repeats.max);
  }
  return length;
}

}  // namespace tandem
