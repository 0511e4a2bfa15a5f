#pragma once

// The one place that reaches into XGrammar's matcher. Check it when the pinned version moves.

#include <earley_parser.h>  // XGrammar's.
#include <xgrammar/xgrammar.h>

namespace tandem {

inline const xgrammar::EarleyParser& ParserOf(const xgrammar::GrammarMatcher& matcher) {
  // No header defines GrammarMatcher::Impl. In the pinned version, its only base is EarleyParser.
  return *reinterpret_cast<const xgrammar::EarleyParser*>(matcher.ImplPtr());
}

// For each byte so far, the rules that begin there and the states that wait for them.
inline const auto& CallersOf(const xgrammar::EarleyParser& parser) {
  struct Access : xgrammar::EarleyParser {
    static constexpr auto Member() { return &Access::rule_id_to_completable_states_; }
  };
  return parser.*Access::Member();
}

}  // namespace tandem
