#pragma once

#include <optional>
#include <span>
#include <vector>

#include "router/sampling/grammar/regex_syntax.h"

namespace tandem {

// A deterministic automaton over characters. It starts in state 0, and every state leads to one
// that accepts. A grammar written from it has one parse for a text, however a pattern is searched.
struct PatternAutomaton {
  struct Edge {
    CharSet characters;
    int target;
  };
  struct State {
    std::vector<Edge> edges;
    bool accepts = false;
  };

  // The automaton of the texts in which one of `branches` is found. Nothing if it would be large.
  static std::optional<PatternAutomaton> Search(std::span<const RegexBranch> branches);

  // The automaton of those of its texts that have `length` characters. Nothing if it would be
  // large, or if there are none.
  std::optional<PatternAutomaton> WithLength(Count length) const;

  // For each state, the fewest characters that lead to one that accepts.
  std::vector<int> Distances() const;

  std::vector<State> states;
};

}  // namespace tandem
