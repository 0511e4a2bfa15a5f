#include "router/sampling/grammar/regex_to_ebnf.h"

#include <utf8proc.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

constexpr int kLastCodePoint = 0x10FFFF;
constexpr int kMaxGroupDepth = 64;

using CharSet = std::vector<std::pair<int, int>>;  // Inclusive ranges of code points, in any order.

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

CharSet Subtract(const CharSet& set, const CharSet& removed) {
  CharSet outside = Complement(set);
  outside.insert(outside.end(), removed.begin(), removed.end());
  return Complement(std::move(outside));
}

// What \d, \w or \s matches in both dialects or, if `either`, in at least one.
CharSet Shorthand(char letter, bool either) {
  if (letter == 's') {
    if (!either) return {{'\t', '\r'}, {' ', ' '}};
    return {{'\t', '\r'},     {0x1C, ' '},      {0x85, 0x85},     {0xA0, 0xA0},
            {0x1680, 0x1680}, {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F},
            {0x205F, 0x205F}, {0x3000, 0x3000}, {0xFEFF, 0xFEFF}};
  }
  CharSet set = {{'0', '9'}};
  if (letter == 'w') set.insert(set.end(), {{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
  if (either) set.emplace_back(0x80, kLastCodePoint);
  return set;
}

std::string EbnfChar(int c) {
  if (c < 0x80 && absl::ascii_isalnum(c)) return {static_cast<char>(c)};
  return c <= 0xFFFF ? absl::StrFormat("\\u%04x", c) : absl::StrFormat("\\U%08x", c);
}

int64_t Saturate(int64_t count) { return std::min(count, Count::kUnbounded); }

// An atom and its quantifier.
struct Term {
  std::string atom;  // EBNF.
  Count atom_length = {1, 1};
  Count repeats = {1, 1};
  // The atom less its JSON escapes, if it has some. XGrammar is quick to repeat only a bare class.
  std::string bare;
};

Count Length(const std::vector<Term>& terms) {
  Count length = {0, 0};
  for (const Term& term : terms) {
    length.min = Saturate(length.min + term.atom_length.min * term.repeats.min);
    length.max = Saturate(length.max + term.atom_length.max * term.repeats.max);
  }
  return length;
}

// Narrows the last repeat of single characters until every match has a length within `wanted`.
bool FitLength(std::vector<Term>& terms, Count wanted, bool can_count) {
  const Count whole = Length(terms);
  if (whole.min >= wanted.min && whole.max <= wanted.max) return true;
  const auto term = std::find_if(terms.rbegin(), terms.rend(), [](const Term& t) {
    return t.atom_length.min == 1 && t.atom_length.max == 1 && t.repeats.min < t.repeats.max;
  });
  if (term == terms.rend()) return false;
  Count repeats = std::exchange(term->repeats, {0, 0});
  const bool counted = can_count && term == terms.rbegin() && repeats.max == Count::kUnbounded &&
                       wanted.max >= kCountedLength;
  const Count others = Length(terms);
  repeats.min = std::max(repeats.min, wanted.min - others.min);
  if (wanted.max < Count::kUnbounded) repeats.max = std::min(repeats.max, wanted.max - others.max);
  term->repeats = {repeats.min, counted ? Count::kUnbounded : repeats.max};
  return repeats.min <= repeats.max;
}

class RegexTranslator {
 public:
  // All but kRegex are a schema's pattern, for a string of `length` characters.
  enum class Use { kRegex, kJsonString, kBareString };

  RegexTranslator(std::string_view regex, Use use, Count length = {})
      : regex_(regex), rest_(regex), use_(use), length_(length) {}

  absl::StatusOr<std::string> Translate() {
    ASSIGN_OR_RETURN(Term whole, Alternatives(0));
    if (!rest_.empty()) return Error("unmatched )");
    return std::move(whole.atom);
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

  absl::StatusOr<Term> Alternatives(int depth) {
    if (depth > kMaxGroupDepth) {
      return Error(absl::StrCat("groups are nested deeper than ", kMaxGroupDepth));
    }
    std::vector<std::string> choices;
    Count length = {Count::kUnbounded, 0};
    do {
      ASSIGN_OR_RETURN(const std::vector<Term> terms, Sequence(depth));
      std::string& choice = choices.emplace_back(terms.empty() ? "\"\"" : "");
      for (const Term& term : terms)
        absl::StrAppend(
            &choice, " ",
            EbnfRepeat(term.repeats.max > 1 && !term.bare.empty() ? term.bare : term.atom,
                       term.repeats));
      const Count own = Length(terms);
      length = {std::min(length.min, own.min), std::max(length.max, own.max)};
    } while (Eat("|"));
    return Term{absl::StrCat("(", absl::StrJoin(choices, " |"), ")"), length};
  }

  absl::StatusOr<std::vector<Term>> Sequence(int depth) {
    std::vector<Term> terms;
    const bool starts = depth == 0 && Eat("^");
    bool ends = false;
    while (!AtSequenceEnd()) {
      if (depth == 0 && Eat("$")) {
        if (!AtSequenceEnd()) return Error("$ is supported only at the end");
        ends = true;
        break;
      }
      ASSIGN_OR_RETURN(Term term, Atom(depth));
      ASSIGN_OR_RETURN(term.repeats, Quantifier());
      terms.push_back(std::move(term));
    }
    if (depth > 0 || use_ == Use::kRegex) return terms;
    // A schema's pattern is searched for. With one anchor, the other side is left open.
    if (starts != ends) {
      ASSIGN_OR_RETURN(Term any, OneOf({{0, kLastCodePoint}}));
      any.repeats = {};
      terms.insert(starts ? terms.end() : terms.begin(), std::move(any));
    }
    if (!FitLength(terms, length_, /*can_count=*/use_ == Use::kJsonString)) {
      return absl::InvalidArgumentError(
          "cannot be combined with this minLength or maxLength; put the lengths in a pattern");
    }
    return terms;
  }

  absl::StatusOr<Term> Atom(int depth) {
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

  absl::StatusOr<Term> Group(int depth) {
    if (Eat("?=") || Eat("?!") || Eat("?<=") || Eat("?<!")) {
      return Error("lookahead and lookbehind are not supported");
    }
    if (Eat("?<") || Eat("?P<")) {
      while (!rest_.empty() && (absl::ascii_isalnum(rest_[0]) || rest_[0] == '_')) {
        rest_.remove_prefix(1);
      }
      if (!Eat(">")) return Error("malformed group name");
    } else if (!Eat("?:") && Eat("?")) {
      return Error("flags and other (? groups are not supported");
    }
    ASSIGN_OR_RETURN(Term group, Alternatives(depth));
    if (!Eat(")")) return Error("unclosed (");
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
        if (!single(item) || !single(last) || item[0] > last[0]) return Error("malformed range");
        item[0].second = last[0].first;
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

  absl::StatusOr<Term> OneOf(const CharSet& wanted) const {
    CharSet set = Subtract(wanted, {{0xD800, 0xDFFF}});
    std::vector<std::string> choices;
    if (use_ == Use::kBareString && set != CharSet{{'<', '<'}}) set = Subtract(set, {{'<', '<'}});
    if (use_ == Use::kJsonString) {
      std::string escapes;
      for (const auto& [c, letter] :
           {std::pair{'"', '"'}, {'\\', '\\'}, {'\n', 'n'}, {'\r', 'r'}, {'\t', 't'}}) {
        if (Subtract({{c, c}}, set).empty()) escapes += EbnfChar(letter);
      }
      if (!escapes.empty()) choices.push_back(absl::StrCat(R"("\\" [)", escapes, "]"));
      set = Subtract(set, {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
    }
    std::string ranges;
    if (!set.empty()) {
      ranges = "[";
      for (const auto& [low, high] : set) {
        ranges += low == high ? EbnfChar(low) : absl::StrCat(EbnfChar(low), "-", EbnfChar(high));
      }
      ranges += "]";
      if (choices.empty()) return Term{ranges};
      choices.push_back(ranges);
    }
    if (choices.empty()) return Error("matches no character that can be generated");
    return Term{.atom = absl::StrCat("(", absl::StrJoin(choices, " | "), ")"), .bare = ranges};
  }

  const std::string_view regex_;
  std::string_view rest_;
  const Use use_;
  const Count length_;
};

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

absl::StatusOr<std::string> RegexToEbnf(std::string_view regex) {
  return RegexTranslator(regex, RegexTranslator::Use::kRegex).Translate();
}

absl::StatusOr<std::string> JsonPatternToEbnf(std::string_view pattern, Count length) {
  return RegexTranslator(pattern, RegexTranslator::Use::kJsonString, length).Translate();
}

absl::StatusOr<std::string> BarePatternToEbnf(std::string_view pattern, Count length) {
  return RegexTranslator(pattern, RegexTranslator::Use::kBareString, length).Translate();
}

}  // namespace tandem
