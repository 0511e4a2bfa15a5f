#include "router/text/tokenizer/added_tokens.h"

#include <algorithm>
#include <utility>

#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

bool TouchesWord(std::string_view before, std::string_view after) {
  return (!after.empty() && IsWordCharacter(FirstChar(after).code)) ||
         (!before.empty() &&
          IsWordCharacter(FirstChar(before.substr(LastCharOffset(before))).code));
}

size_t SkipSpace(std::string_view text, size_t at) {
  while (at < text.size()) {
    const Utf8Char next = FirstChar(text.substr(at));
    if (!IsWhiteSpace(next.code)) break;
    at += next.size;
  }
  return at;
}

size_t SkipSpaceBackwards(std::string_view text, size_t at, size_t limit) {
  while (at > limit) {
    const size_t previous = LastCharOffset(text.substr(0, at));
    if (!IsWhiteSpace(FirstChar(text.substr(previous)).code)) break;
    at = previous;
  }
  return at;
}

}  // namespace

void AddedTokenFinder::Add(AddedToken token) {
  if (token.content.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(token.content[0]));
  uint64_t node = 0;
  for (const uint8_t byte : token.content) {
    const auto [child, is_new] = children_.try_emplace(node << 8 | byte, token_of_node_.size());
    if (is_new) token_of_node_.push_back(-1);
    node = child->second;
  }
  token_of_node_[node] = tokens_.size();
  tokens_.push_back(std::move(token));
}

const AddedToken* AddedTokenFinder::Longest(std::string_view text, size_t max_special) const {
  const AddedToken* longest = nullptr;
  uint64_t node = 0;
  for (const uint8_t byte : text) {
    const auto child = children_.find(node << 8 | byte);
    if (child == children_.end()) break;
    node = child->second;
    if (token_of_node_[node] < 0) continue;
    const AddedToken& token = tokens_[token_of_node_[node]];
    if (!token.special || token.content.size() <= max_special) longest = &token;
  }
  return longest;
}

std::vector<AddedTokenFinder::Part> AddedTokenFinder::Cut(std::string_view text,
                                                          std::span<const TextSpan> literal_spans,
                                                          size_t max_tokens) const {
  std::vector<Part> parts;
  size_t taken = 0;      // Where the next part begins.
  size_t space_end = 0;  // The end of the last white space swallowed, so that none is read twice.
  auto literal = literal_spans.begin();
  for (size_t at = 0; at < text.size() && parts.size() <= max_tokens;) {
    const AddedToken* token = nullptr;
    if (first_bytes_[static_cast<uint8_t>(text[at])]) {
      while (literal != literal_spans.end() && literal->end <= at) ++literal;
      const size_t limit = literal == literal_spans.end() ? text.size() : literal->begin;
      token = Longest(text.substr(at), std::max(limit, at) - at);
    }
    if (token == nullptr) {
      ++at;
      continue;
    }
    size_t begin = at;
    at += token->content.size();
    if (token->single_word && TouchesWord(text.substr(0, begin), text.substr(at))) continue;
    if (token->lstrip) begin = SkipSpaceBackwards(text, begin, taken);
    parts.push_back({{taken, std::max(taken, begin)}, token});
    if (token->rstrip) space_end = SkipSpace(text, std::max(at, space_end));
    taken = token->rstrip ? space_end : at;
  }
  parts.push_back({{taken, text.size()}});
  return parts;
}

}  // namespace tandem
