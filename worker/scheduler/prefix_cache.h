#pragma once

#include <list>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/cache/cache_manager.h"
#include "proto/sampling/prefix_marks.h"

namespace tandem {

// Keeps blocks of state after their sequences end, in a tree keyed by the tokens themselves, so a
// hit is never a hash collision. The least recently used leaves go first. Each CacheScope has a
// tree of its own: an adapter changes the state, and the time of an answer must tell an API key
// nothing of the others' prompts.
class PrefixCache {
  struct Node;
  using Nodes = std::list<Node>;

 public:
  // The last block that a sequence added, while it is cached. With it, adding a long prompt chunk
  // by chunk does not walk the tree from its root each time.
  using Bookmark = std::weak_ptr<Nodes::iterator>;

  explicit PrefixCache(CacheManager& cache) : cache_(cache) {}

  // Starts the new `state` from the longest cached prefix of `tokens` that can be resumed. Returns
  // the length of the longest cached prefix, resumable or not.
  absl::StatusOr<int> Restore(const std::string& scope, std::span<const TokenId> tokens,
                              SequenceState& state);
  // Adds the whole blocks of `state`, as far as `tokens` say what its positions hold. The blocks
  // from `from` on, which an earlier call for this state returned, count as just used.
  Bookmark Insert(const std::string& scope, std::span<const TokenId> tokens, SequenceState& state,
                  const Bookmark& from = {});

  // CacheManager::Reserve, which drops blocks that no sequence uses until it succeeds.
  bool Reserve(SequenceState& state, int length);
  // Drops every block. No sequence may be running.
  void Clear();

  // Marks name cached prefixes for the routers; see PrefixMarker.
  std::vector<uint64_t> AllMarks() const;
  // For each mark that has come or gone since the last call, whether it is cached now.
  std::map<uint64_t, bool> TakeChanges() { return std::exchange(changes_, {}); }

 private:
  using Children = std::map<std::vector<TokenId>, Nodes::iterator>;
  using Roots = std::map<std::string, Children>;  // By scope. None is empty.

  struct Node {
    std::unique_ptr<StateBlock> block;
    Children children;
    Children* siblings;
    Children::iterator entry;  // In `siblings`.
    Roots::iterator root;      // Set only at depth 0.
    PrefixMarker marker;
    std::vector<uint64_t> marks;
    size_t depth = 0;                       // How many blocks come before it.
    std::shared_ptr<Nodes::iterator> self;  // What bookmarks point to.
  };

  std::vector<TokenId> Key(std::span<const TokenId> tokens, size_t block) const;
  std::vector<Nodes::iterator> Match(const std::string& scope, std::span<const TokenId> tokens,
                                     const Bookmark& from = {});
  static size_t EndOf(const std::vector<Nodes::iterator>& path);
  bool EvictOne();
  void Touch(const std::vector<Nodes::iterator>& path);

  CacheManager& cache_;
  Nodes nodes_;  // Least recently used first. A touched node comes before its parent.
  Roots roots_;
  std::map<uint64_t, bool> changes_;
};

}  // namespace tandem
