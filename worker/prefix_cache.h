#pragma once

#include <list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine.h"
#include "proto/contract/prefix_marks.h"

namespace tandem {

// Keeps blocks of state after their sequences end, in a tree keyed by the tokens themselves, so a
// hit is never a hash collision. The least recently used leaves go first. Each tenant has a tree
// of its own, so that the time of an answer tells it nothing of the others' prompts.
class PrefixCache {
 public:
  explicit PrefixCache(Engine& engine) : engine_(engine) {}

  int tokens() const { return static_cast<int>(nodes_.size()) * engine_.info().block_tokens; }

  // Starts the new `state` from the longest cached prefix of `tokens` that can be resumed. Returns
  // the length of the longest cached prefix, resumable or not.
  absl::StatusOr<int> Restore(const std::string& tenant, std::span<const TokenId> tokens,
                              SequenceState& state);
  // Adds the whole blocks of `state`, whose positions hold the first of `tokens`.
  void Insert(const std::string& tenant, std::span<const TokenId> tokens,
              const SequenceState& state);

  // Engine::Reserve, which drops blocks that no sequence uses until it succeeds.
  bool Reserve(SequenceState& state, int length);

  std::vector<uint64_t> AllMarks() const;
  // For each mark that has come or gone since the last call, whether it is cached now.
  std::map<uint64_t, bool> TakeNews() { return std::exchange(news_, {}); }

 private:
  struct Node;
  using Nodes = std::list<Node>;
  using Children = std::map<std::vector<TokenId>, Nodes::iterator>;

  struct Node {
    std::unique_ptr<StateBlock> block;
    Children children;
    Children* siblings;
    Children::iterator entry;  // In `siblings`.
    PrefixMarker marker;
    std::vector<uint64_t> marks;
  };

  std::vector<TokenId> Key(std::span<const TokenId> tokens, size_t block) const;
  std::vector<Nodes::iterator> Match(const std::string& tenant, std::span<const TokenId> tokens);
  bool EvictOne();
  void Touch(const std::vector<Nodes::iterator>& path);

  Engine& engine_;
  Nodes nodes_;  // Least recently used first. A touched node comes before its parent.
  std::map<std::string, Children> roots_;
  std::map<uint64_t, bool> news_;
};

}  // namespace tandem
