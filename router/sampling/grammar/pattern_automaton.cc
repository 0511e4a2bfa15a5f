#include "router/sampling/grammar/pattern_automaton.h"

#include <algorithm>
#include <climits>
#include <map>
#include <set>
#include <utility>

namespace tandem {
namespace {

// Each state becomes a rule, and compiling a rule takes a pass over the vocabulary.
constexpr size_t kMaxAutomatonStates = 128;
constexpr size_t kMaxNodes = 4096;
constexpr int kNoWayOut = INT_MAX;

// Thompson's nondeterministic automaton, built from the end of a pattern to its start.
class Nfa {
 public:
  using Nodes = std::vector<int>;  // Ascending.

  static constexpr int kAccept = 0;
  static constexpr int kAcceptAnyRest = 1;

  explicit Nfa(std::span<const RegexBranch> branches) {
    Add({});
    AnyTextThen(kAccept);
    for (const RegexBranch& branch : branches) {
      const int first = Sequence(branch.terms, branch.at_end ? kAccept : kAcceptAnyRest);
      starts_.push_back(branch.at_start ? first : AnyTextThen(first));
    }
  }

  bool too_large() const { return nodes_.size() > kMaxNodes; }

  Nodes Start() const { return Closure(starts_); }

  // Where each character leads from `from`. Characters that lead nowhere are left out.
  std::map<Nodes, CharSet> Moves(const Nodes& from) const {
    // Code points at which a range begins or ends. Between two, all characters lead alike.
    std::set<int> cuts;
    for (const int node : from) {
      for (const auto& [low, high] : nodes_[node].characters) cuts.insert({low, high + 1});
    }
    std::map<Nodes, CharSet> moves;
    for (auto cut = cuts.begin(); cut != cuts.end() && std::next(cut) != cuts.end(); ++cut) {
      std::vector<int> targets;
      for (const int node : from) {
        if (Contains(nodes_[node].characters, *cut)) targets.push_back(nodes_[node].next);
      }
      if (!targets.empty()) moves[Closure(targets)].emplace_back(*cut, *std::next(cut) - 1);
    }
    return moves;
  }

 private:
  struct Node {
    CharSet characters;  // Each leads to `next`.
    int next = 0;
    std::vector<int> skips;  // The epsilon transitions: nodes that follow without a character.
  };

  int Add(Node node) {
    nodes_.push_back(std::move(node));
    return static_cast<int>(nodes_.size()) - 1;
  }

  // Each of these adds nodes that match a part of the pattern and then go on to `next`, and returns
  // the first of them.

  int AnyTextThen(int next) {
    const int self = static_cast<int>(nodes_.size());
    return Add({.characters = AnyCharacter(), .next = self, .skips = {next}});
  }

  int Sequence(std::span<const RegexTerm> terms, int next) {
    for (auto term = terms.rbegin(); term != terms.rend(); ++term) next = Repeat(*term, next);
    return next;
  }

  int Repeat(const RegexTerm& term, int next) {
    int first = next;
    if (term.repeats.max == Count::kUnbounded) {
      first = Add({});
      const int body = OneRepeat(term, first);
      nodes_[first].skips = {body, next};
    } else {
      for (int64_t count = term.repeats.min; count < term.repeats.max && !too_large(); ++count) {
        first = Add({.skips = {OneRepeat(term, first), next}});
      }
    }
    for (int64_t count = 0; count < term.repeats.min && !too_large(); ++count) {
      first = OneRepeat(term, first);
    }
    return first;
  }

  int OneRepeat(const RegexTerm& term, int next) {
    Node node = {.characters = term.characters, .next = next};
    for (const auto& choice : term.choices) node.skips.push_back(Sequence(choice, next));
    return Add(std::move(node));
  }

  // The nodes that accept or take a character, among those that skips lead to from `pending`.
  Nodes Closure(std::vector<int> pending) const {
    std::set<int> seen;
    while (!pending.empty()) {
      const int node = pending.back();
      pending.pop_back();
      if (!seen.insert(node).second) continue;
      pending.insert(pending.end(), nodes_[node].skips.begin(), nodes_[node].skips.end());
    }
    // Once the pattern has been found, other attempts at it no longer matter.
    if (seen.contains(kAcceptAnyRest)) return {kAccept, kAcceptAnyRest};
    std::erase_if(seen,
                  [&](int node) { return node != kAccept && nodes_[node].characters.empty(); });
    return {seen.begin(), seen.end()};
  }

  std::vector<Node> nodes_;
  std::vector<int> starts_;
};

// Numbers keys in the order in which they are first seen.
template <class Key>
class Numbering {
 public:
  int NumberOf(const Key& key) {
    const auto [entry, is_new] = numbers_.try_emplace(key, keys_.size());
    if (is_new) keys_.push_back(key);
    return entry->second;
  }
  size_t size() const { return keys_.size(); }
  Key operator[](size_t number) const { return keys_[number]; }

 private:
  std::map<Key, int> numbers_;
  std::vector<Key> keys_;
};

// Drops the states that lead to none that accepts. Nothing if the start is one of them.
std::optional<PatternAutomaton> WithoutDeadEnds(const PatternAutomaton& automaton) {
  const std::vector<int> distances = automaton.Distances();
  if (distances[0] == kNoWayOut) return std::nullopt;
  PatternAutomaton result;
  Numbering<int> kept;
  kept.NumberOf(0);
  while (result.states.size() < kept.size()) {
    PatternAutomaton::State state = automaton.states[kept[result.states.size()]];
    std::erase_if(state.edges,
                  [&](const auto& edge) { return distances[edge.target] == kNoWayOut; });
    for (PatternAutomaton::Edge& edge : state.edges) edge.target = kept.NumberOf(edge.target);
    result.states.push_back(std::move(state));
  }
  return result;
}

}  // namespace

std::optional<PatternAutomaton> PatternAutomaton::Search(std::span<const RegexBranch> branches) {
  const Nfa nfa(branches);
  if (nfa.too_large()) return std::nullopt;
  PatternAutomaton automaton;
  Numbering<Nfa::Nodes> subsets;
  subsets.NumberOf(nfa.Start());
  while (automaton.states.size() < subsets.size()) {
    if (subsets.size() > kMaxAutomatonStates) return std::nullopt;
    const Nfa::Nodes nodes = subsets[automaton.states.size()];
    State& state = automaton.states.emplace_back();
    state.accepts = std::ranges::binary_search(nodes, Nfa::kAccept);
    for (auto& [target, characters] : nfa.Moves(nodes)) {
      state.edges.push_back({std::move(characters), subsets.NumberOf(target)});
    }
  }
  return automaton;
}

std::optional<PatternAutomaton> PatternAutomaton::WithLength(Count length) const {
  const bool has_max = length.max < Count::kUnbounded;
  PatternAutomaton product;
  Numbering<std::pair<int, int64_t>> pairs;  // A state of this, and the characters so far.
  pairs.NumberOf({0, 0});
  while (product.states.size() < pairs.size()) {
    if (pairs.size() > kMaxAutomatonStates) return std::nullopt;
    const auto [own, count] = pairs[product.states.size()];
    State& state = product.states.emplace_back();
    state.accepts = states[own].accepts && count >= length.min;
    if (count == length.max) continue;
    // Without a maximum, all counts from the minimum on are alike.
    const int64_t next_count = has_max ? count + 1 : std::min(count + 1, length.min);
    for (const Edge& edge : states[own].edges) {
      state.edges.push_back({edge.characters, pairs.NumberOf({edge.target, next_count})});
    }
  }
  return WithoutDeadEnds(product);
}

std::vector<int> PatternAutomaton::Distances() const {
  std::vector<int> distances;
  distances.reserve(states.size());
  for (const State& state : states) distances.push_back(state.accepts ? 0 : kNoWayOut);
  for (bool changed = true; changed;) {
    changed = false;
    for (size_t from = 0; from < states.size(); ++from) {
      for (const Edge& edge : states[from].edges) {
        if (distances[edge.target] >= distances[from] - 1) continue;
        distances[from] = distances[edge.target] + 1;
        changed = true;
      }
    }
  }
  return distances;
}

}  // namespace tandem
