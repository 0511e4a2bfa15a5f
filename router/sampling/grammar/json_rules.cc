#include "router/sampling/grammar/json_rules.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

// Whitespace and digits are limited so that a weak model cannot go on for ever. The lookaheads
// (=...) change no match; they let XGrammar rule tokens out while compiling and not at each step.
constexpr std::string_view kCommonRules = R"(
ws ::= ("" | " " | "\n" indent16) (=["{}[\]0-9tfn\-])
gap ::= ("" | " ") (=["{[0-9tfn\-])
string ::= "\"" string_rest
string_rest ::= ("\"" | [^\u0000-\u001f"\\\ud800-\udfff] string_rest | "\\" escape string_rest) (=[ \n,:}\]])
escape ::= ["\\/bfnrt] | "u" ([0-9a-cefA-CEF] [0-9a-fA-F] | [dD] [0-7] | [dD] [89abAB] [0-9a-fA-F] [0-9a-fA-F] "\\u" [dD] [c-fC-F]) [0-9a-fA-F] [0-9a-fA-F]
integer ::= "0" | "-"? [1-9] [0-9]{0,18}
number ::= "-"? ("0" | [1-9] [0-9]{0,18}) ("." [0-9]{1,17})? ([eE] [+\-]? [0-9]{1,2})?
member ::= string ":" gap any
any ::= string | number | "true" | "false" | "null" | "[]" | "{}" | "[" ws any ("," ws any)* ws "]" | "{" ws member ("," ws member)* ws "}"
)";

// The rule indentN matches up to N spaces or tabs. Written as a count, the rules that XGrammar
// makes would have no lookahead, and each would leave undecided every token that begins with a
// space.
std::string IndentRules() {
  constexpr int kMaxIndent = 16;
  std::string rules;
  for (int most = 1; most <= kMaxIndent; ++most) {
    const std::string rest = most > 1 ? absl::StrCat(" indent", most - 1) : "";
    absl::StrAppend(&rules, "indent", most, R"( ::= ("" | [ \t])", rest,
                    R"x() (=["{}[\]0-9tfn\-]))x", "\n");
  }
  return rules;
}

}  // namespace

std::string JsonRules::Name(int rule) { return absl::StrCat("r", rule); }

int JsonRules::Add(Rule rule) {
  const auto [entry, added] = by_body_.emplace(rule.body, rules_.size());
  if (added) rules_.push_back(std::move(rule));
  return entry->second;
}

int JsonRules::Reserve() {
  rules_.push_back({"any"});
  return rules_.size() - 1;
}

void JsonRules::Define(int reserved, int target) {
  rules_[reserved] = {.body = Name(target), .needs = {target}, .length = rules_[target].length};
}

bool JsonRules::Ends(int rule) {
  const size_t first_new = ends_.size();
  ends_.resize(rules_.size());
  const auto has_end = [&](int needed) -> bool { return ends_[needed]; };
  for (bool changed = true; changed;) {
    changed = false;
    for (size_t i = first_new; i < rules_.size(); ++i) {
      const std::vector<int>& needs = rules_[i].needs;
      if (!ends_[i] && (rules_[i].is_choice ? std::ranges::any_of(needs, has_end)
                                            : std::ranges::all_of(needs, has_end))) {
        ends_[i] = changed = true;
      }
    }
  }
  return ends_[rule];
}

std::string JsonRules::Ebnf(const std::string& root) const {
  std::string grammar = absl::StrCat("root ::= ", root, kCommonRules, IndentRules());
  for (size_t i = 0; i < rules_.size(); ++i) {
    absl::StrAppend(&grammar, Name(i), " ::= ", rules_[i].body, "\n");
  }
  for (const auto& [name, body] : named_) absl::StrAppend(&grammar, name, " ::= ", body, "\n");
  return grammar;
}

}  // namespace tandem
