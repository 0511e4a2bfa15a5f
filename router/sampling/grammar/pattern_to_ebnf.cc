#include "router/sampling/grammar/pattern_to_ebnf.h"

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/sampling/grammar/pattern_automaton.h"
#include "router/sampling/grammar/regex_to_ebnf.h"
#include "router/sampling/grammar/string_lengths.h"

// A pattern becomes a grammar in one of two ways. As one expression, it compiles quickly even with
// large counts, but masks are slow if it repeats a class that has escapes, or is searched for. As
// an automaton with a rule for each state, masks are quick, but there can be only so many states.

namespace tandem {
namespace {

// From this length on, a LengthCounter is far cheaper than a grammar that spells the count out.
constexpr int64_t kCountedLength = 64;

constexpr std::string_view kClosingQuote = R"("\"")";
// What may follow a string. This changes no match, and lets XGrammar rule tokens out in advance.
constexpr std::string_view kAfterString = R"((=[ \n,:}\]]))";

bool IsRepeatOfOneCharacter(const RegexTerm& term) {
  return LengthOfOne(term) == Count{1, 1} && term.repeats.min < term.repeats.max;
}

// Narrows the last repeat of single characters until every match has a length within `wanted`. With
// `can_count`, a repeat that ends the match stays open, and a LengthCounter must end it.
bool FitLength(std::vector<RegexTerm>& terms, Count wanted, bool can_count) {
  const Count whole = Length(terms);
  if (whole.min >= wanted.min && whole.max <= wanted.max) return true;
  const auto term = std::find_if(terms.rbegin(), terms.rend(), IsRepeatOfOneCharacter);
  if (term == terms.rend()) return false;
  Count repeats = std::exchange(term->repeats, {0, 0});
  const bool counted = can_count && term == terms.rbegin() && repeats.max == Count::kUnbounded;
  const Count others = Length(terms);
  repeats.min = std::max(repeats.min, wanted.min - others.min);
  if (wanted.max < Count::kUnbounded) repeats.max = std::min(repeats.max, wanted.max - others.max);
  term->repeats = {repeats.min, counted ? Count::kUnbounded : repeats.max};
  return repeats.min <= repeats.max;
}

// The terms of `branch`, with any text on each side that has no anchor. An expression can hold only
// one open repeat to a maximum length, so for that the start is closed, and then the end.
std::optional<std::vector<RegexTerm>> SearchTerms(const RegexBranch& branch, Count length,
                                                  bool can_count) {
  const RegexTerm any_text = {.characters = AnyCharacter(), .repeats = {}};
  for (const auto& [open_start, open_end] :
       {std::pair{true, true}, {false, true}, {false, false}}) {
    std::vector<RegexTerm> terms = branch.terms;
    if (open_start && !branch.at_start) terms.insert(terms.begin(), any_text);
    if (open_end && !branch.at_end) terms.push_back(any_text);
    if (FitLength(terms, length, can_count)) return terms;
  }
  return std::nullopt;
}

std::optional<std::string> Expression(const std::vector<RegexBranch>& branches, Count length,
                                      Spelling spelling, bool can_count) {
  std::vector<std::vector<RegexTerm>> choices;
  for (const RegexBranch& branch : branches) {
    std::optional<std::vector<RegexTerm>> terms = SearchTerms(branch, length, can_count);
    if (!terms) return std::nullopt;
    choices.push_back(*std::move(terms));
  }
  return EbnfChoices(choices, spelling);
}

std::optional<JsonStringRules> AsExpression(const std::vector<RegexBranch>& branches, Count length,
                                            int id) {
  const bool can_count = length.max >= kCountedLength;
  const std::optional<std::string> inside =
      Expression(branches, length, Spelling::kJsonString, can_count);
  if (!inside) return std::nullopt;
  JsonStringRules rules = {.counted = {.max = can_count ? length.max : Count::kUnbounded}};
  rules.start = absl::StrCat(LengthRuleName({.length = rules.counted}), "_", id);
  rules.bodies[rules.start] = absl::StrCat(*inside, " ", kClosingQuote);
  return rules;
}

// Turns the count in a pattern such as ^.{1,500}$ into a length, which needs no state for each
// character. Returns the string's new limits.
Count MoveCountToLength(RegexBranch& branch, Count length) {
  std::vector<RegexTerm>& terms = branch.terms;
  const auto term = std::ranges::find_if(terms, IsRepeatOfOneCharacter);
  if (!branch.at_start || !branch.at_end || term == terms.end()) return length;
  const Count whole = Length(terms);
  const Count repeats = std::exchange(term->repeats, {0, 0});
  const Count others = Length(terms);
  if (others.min != others.max) {
    term->repeats = repeats;
    return length;
  }
  term->repeats = {};
  return {std::max(length.min, whole.min), std::min(length.max, whole.max)};
}

JsonStringRules RulesOfStates(const PatternAutomaton& automaton, Count counted, int id) {
  const std::vector<int> distances = automaton.Distances();
  const int farthest = std::ranges::max(distances);
  const auto name = [&](int state) {
    return absl::StrCat(LengthRuleName({counted, distances[state], farthest}), "_", id, "_", state);
  };
  JsonStringRules rules = {.start = name(0), .counted = counted};
  for (int index = 0; index < automaton.states.size(); ++index) {
    const PatternAutomaton::State& state = automaton.states[index];
    std::vector<std::string> choices;
    if (state.accepts) choices.emplace_back(kClosingQuote);
    for (const auto& [characters, target] : state.edges) {
      for (const std::string& character : EbnfCharacters(characters, Spelling::kJsonString)) {
        choices.push_back(absl::StrCat(character, " ", name(target)));
      }
    }
    rules.bodies[name(index)] =
        absl::StrCat("(", absl::StrJoin(choices, " | "), ") ", kAfterString);
  }
  return rules;
}

std::optional<JsonStringRules> AsAutomaton(std::vector<RegexBranch> branches, Count length,
                                           int id) {
  if (branches.size() == 1) length = MoveCountToLength(branches[0], length);
  const std::optional<PatternAutomaton> search = PatternAutomaton::Search(branches);
  if (!search || length.min > length.max) return std::nullopt;
  // A LengthCounter's limits apply to every branch of an anyOf that the string is in, so counting
  // in the automaton's states is better where few will do. A counter can also enforce a minimum
  // only if the string can always go on.
  const bool always_goes_on =
      std::ranges::none_of(search->states, [](const auto& state) { return state.edges.empty(); });
  for (const Count counted : {Count(), Count{.max = length.max}, length}) {
    const Count spelled = {counted.min > 0 ? 0 : length.min,
                           counted.max < Count::kUnbounded ? Count::kUnbounded : length.max};
    if (spelled.max < Count::kUnbounded && spelled.max >= kCountedLength) continue;
    if (counted.min > 0 && (!always_goes_on || length.min < kCountedLength)) continue;
    const std::optional<PatternAutomaton> automaton = search->WithLength(spelled);
    if (automaton && automaton->Distances()[0] <= length.max) {
      return RulesOfStates(*automaton, counted, id);
    }
  }
  return std::nullopt;
}

bool RepeatsAnEscape(const RegexTerm& term) {
  for (const std::vector<RegexTerm>& choice : term.choices) {
    if (std::ranges::any_of(choice, RepeatsAnEscape)) return true;
  }
  const CharSet escaped = {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}};
  return term.repeats.max > 1 &&
         Subtract(term.characters, escaped) != Subtract(term.characters, {});
}

bool IsQuickAsExpression(const RegexBranch& branch) {
  return branch.at_start && branch.at_end && std::ranges::none_of(branch.terms, RepeatsAnEscape);
}

}  // namespace

JsonStringRules JsonPatternToEbnf(const std::vector<RegexBranch>& branches, Count length, int id) {
  std::optional<JsonStringRules> rules;
  if (std::ranges::all_of(branches, IsQuickAsExpression))
    rules = AsExpression(branches, length, id);
  if (!rules) rules = AsAutomaton(branches, length, id);
  if (!rules) rules = AsExpression(branches, length, id);
  // An expression always fits a string of any length.
  return rules ? *std::move(rules) : JsonPatternToEbnf(branches, Count(), id);
}

std::string BarePatternToEbnf(const std::vector<RegexBranch>& branches, Count length) {
  std::optional<std::string> expression =
      Expression(branches, length, Spelling::kBareString, /*can_count=*/false);
  return expression ? *std::move(expression) : BarePatternToEbnf(branches, Count());
}

}  // namespace tandem
