#include "worker/scheduler/prefix_cache.h"

#include <algorithm>
#include <ranges>

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

// A block behind the window of a model whose layers are all windowed holds no page, so the cache's
// size alone does not limit the tree. It may name this many times the tokens of the cache.
constexpr int64_t kMostCacheSizes = 8;

}  // namespace

std::vector<TokenId> PrefixCache::Key(std::span<const TokenId> tokens, size_t block) const {
  const size_t size = cache_.info().block_tokens;
  const std::span<const TokenId> key = tokens.subspan(block * size, size);
  return {key.begin(), key.end()};
}

std::vector<PrefixCache::Nodes::iterator> PrefixCache::Match(const std::string& scope,
                                                             std::span<const TokenId> tokens,
                                                             const Bookmark& from) {
  std::vector<Nodes::iterator> path;
  if (const auto node = from.lock()) path.push_back(*node);
  const auto root = roots_.find(scope);
  if (root == roots_.end()) return path;
  const Children* children = path.empty() ? &root->second : &path.back()->children;
  while (EndOf(path) < tokens.size() / cache_.info().block_tokens) {
    const auto found = children->find(Key(tokens, EndOf(path)));
    if (found == children->end()) break;
    path.push_back(found->second);
    children = &found->second->children;
  }
  return path;
}

size_t PrefixCache::EndOf(const std::vector<Nodes::iterator>& path) {
  return path.empty() ? 0 : path.back()->depth + 1;
}

void PrefixCache::Touch(const std::vector<Nodes::iterator>& path) {
  for (const auto node : path | std::views::reverse) nodes_.splice(nodes_.end(), nodes_, node);
}

absl::StatusOr<int> PrefixCache::Restore(const std::string& scope, std::span<const TokenId> tokens,
                                         SequenceState& state) {
  std::vector<Nodes::iterator> path = Match(scope, tokens);
  const int matched = static_cast<int>(path.size()) * cache_.info().block_tokens;
  std::vector<const StateBlock*> blocks(path.size());
  std::ranges::transform(path, blocks.begin(), [](auto node) { return node->block.get(); });
  blocks.resize(cache_.CountResumable(blocks));
  path.resize(blocks.size());
  Touch(path);
  RETURN_IF_ERROR(cache_.Restore(state, blocks));
  return matched;
}

PrefixCache::Bookmark PrefixCache::Insert(const std::string& scope, std::span<const TokenId> tokens,
                                          SequenceState& state, const Bookmark& from) {
  const int block_tokens = cache_.info().block_tokens;
  const int64_t most_nodes = kMostCacheSizes * cache_.info().cache_tokens / block_tokens;
  while (std::ssize(nodes_) > most_nodes && EvictOne()) continue;

  tokens = tokens.first(std::min<size_t>(tokens.size(), state.length()));
  std::vector<Nodes::iterator> path = Match(scope, tokens, from);
  for (const auto node : path) cache_.Complete(*node->block, state, node->depth);
  for (size_t depth = EndOf(path); depth < tokens.size() / block_tokens; ++depth) {
    Children& siblings = path.empty() ? roots_[scope] : path.back()->children;
    const auto node = nodes_.insert(nodes_.end(), {cache_.Share(state, depth)});
    node->depth = depth;
    node->self = std::make_shared<Nodes::iterator>(node);
    node->siblings = &siblings;
    if (depth == 0) node->root = roots_.find(scope);
    node->entry = siblings.emplace(Key(tokens, depth), node).first;
    node->marker = path.empty() ? PrefixMarker(scope) : path.back()->marker;
    node->marks = node->marker.Extend(node->entry->first);
    for (const uint64_t mark : node->marks) changes_[mark] = true;
    path.push_back(node);
  }
  Touch(path);
  return path.empty() ? Bookmark() : path.back()->self;
}

std::vector<uint64_t> PrefixCache::AllMarks() const {
  std::vector<uint64_t> marks;
  for (const Node& node : nodes_) marks.insert(marks.end(), node.marks.begin(), node.marks.end());
  return marks;
}

bool PrefixCache::Reserve(SequenceState& state, int length) {
  while (!cache_.Reserve(state, length)) {
    if (!EvictOne()) return false;
  }
  return true;
}

void PrefixCache::Clear() {
  for (const uint64_t mark : AllMarks()) changes_[mark] = false;
  roots_.clear();
  nodes_.clear();
}

bool PrefixCache::EvictOne() {
  const auto victim = std::ranges::find_if(
      nodes_, [&](const Node& node) { return node.children.empty() && !node.block->in_use(); });
  if (victim == nodes_.end()) return false;
  // What was passed over is in use, and so recent. Left in front, it would lengthen every search.
  nodes_.splice(nodes_.end(), nodes_, nodes_.begin(), victim);
  for (const uint64_t mark : victim->marks) changes_[mark] = false;
  victim->siblings->erase(victim->entry);
  if (victim->depth == 0 && victim->siblings->empty()) roots_.erase(victim->root);
  nodes_.erase(victim);
  return true;
}

}  // namespace tandem
