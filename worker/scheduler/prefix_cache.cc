#include "worker/scheduler/prefix_cache.h"

#include <algorithm>
#include <ranges>

#include "absl/status/status_macros.h"

namespace tandem {

std::vector<TokenId> PrefixCache::Key(std::span<const TokenId> tokens, size_t block) const {
  const size_t size = engine_.info().block_tokens;
  const std::span<const TokenId> key = tokens.subspan(block * size, size);
  return {key.begin(), key.end()};
}

std::vector<PrefixCache::Nodes::iterator> PrefixCache::Match(const std::string& tenant,
                                                             std::span<const TokenId> tokens,
                                                             const Bookmark& from) {
  std::vector<Nodes::iterator> path;
  if (const auto node = from.lock()) path.push_back(*node);
  const Children* children = path.empty() ? &roots_[tenant] : &path.back()->children;
  while (EndOf(path) < tokens.size() / engine_.info().block_tokens) {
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

absl::StatusOr<int> PrefixCache::Restore(const std::string& tenant, std::span<const TokenId> tokens,
                                         SequenceState& state) {
  std::vector<Nodes::iterator> path = Match(tenant, tokens);
  const int matched = static_cast<int>(path.size()) * engine_.info().block_tokens;
  while (!path.empty() && !path.back()->block->resumable()) path.pop_back();
  Touch(path);
  std::vector<const StateBlock*> blocks(path.size());
  std::ranges::transform(path, blocks.begin(), [](auto node) { return node->block.get(); });
  RETURN_IF_ERROR(engine_.Restore(state, blocks));
  return matched;
}

PrefixCache::Bookmark PrefixCache::Insert(const std::string& tenant,
                                          std::span<const TokenId> tokens,
                                          const SequenceState& state, const Bookmark& from) {
  std::vector<Nodes::iterator> path = Match(tenant, tokens.first(state.length()), from);
  // A block that is cached already may only now have had its end saved.
  const int saved = state.resumable_length() / engine_.info().block_tokens - 1;
  for (const auto node : path) {
    if (std::cmp_equal(node->depth, saved) && !node->block->resumable())
      node->block = engine_.Snapshot(state, saved);
  }
  for (size_t depth = EndOf(path); depth < state.length() / engine_.info().block_tokens; ++depth) {
    Children& siblings = path.empty() ? roots_[tenant] : path.back()->children;
    const auto node = nodes_.insert(nodes_.end(), {engine_.Snapshot(state, depth)});
    node->depth = depth;
    node->self = std::make_shared<Nodes::iterator>(node);
    node->siblings = &siblings;
    node->entry = siblings.emplace(Key(tokens, depth), node).first;
    node->marker = path.empty() ? PrefixMarker(tenant) : path.back()->marker;
    node->marks = node->marker.Extend(node->entry->first);
    for (const uint64_t mark : node->marks) news_[mark] = true;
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
  while (!engine_.Reserve(state, length)) {
    if (!EvictOne()) return false;
  }
  return true;
}

bool PrefixCache::EvictOne() {
  const auto victim = std::ranges::find_if(
      nodes_, [&](const Node& node) { return node.children.empty() && !node.block->in_use(); });
  if (victim == nodes_.end()) return false;
  // What was passed over is in use, and so recent. Left in front, it would lengthen every search.
  nodes_.splice(nodes_.end(), nodes_, nodes_.begin(), victim);
  for (const uint64_t mark : victim->marks) news_[mark] = false;
  victim->siblings->erase(victim->entry);
  nodes_.erase(victim);
  return true;
}

}  // namespace tandem
