#pragma once

// The one place that reaches into XGrammar's matcher. Its public interface shows neither the
// parser's states, which the mask cache and string lengths need, nor how much memory it holds.
// Check this file when the pinned version moves.

#include <earley_parser.h>  // XGrammar's.
#include <xgrammar/xgrammar.h>

#include <cstdint>
#include <utility>

namespace xgrammar {
extern thread_local int64_t parser_work_left;  // CMakeLists.txt adds it to the parser.
}  // namespace xgrammar

namespace tandem {

// While this lives, matchers on this thread may take so many steps, each about the making of one
// Earley item. After that they give wrong answers quickly, but can still be rolled back.
class StepLimit {
 public:
  explicit StepLimit(int64_t steps)
      : outer_(std::exchange(xgrammar::parser_work_left, kWorkPerStep * steps)) {}
  StepLimit(const StepLimit&) = delete;
  StepLimit& operator=(const StepLimit&) = delete;
  ~StepLimit() { xgrammar::parser_work_left = outer_; }

  static bool exceeded() { return xgrammar::parser_work_left < 0; }

 private:
  static constexpr int64_t kWorkPerStep = 16;

  int64_t outer_;
};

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

// What the parser remembers of the output so far.
inline size_t HistoryBytes(const xgrammar::EarleyParser& parser) {
  struct Access : xgrammar::EarleyParser {
    static constexpr auto Member() { return &Access::scanable_state_history_; }
  };
  return MemorySize(parser.*Access::Member()) + MemorySize(CallersOf(parser));
}

}  // namespace tandem
