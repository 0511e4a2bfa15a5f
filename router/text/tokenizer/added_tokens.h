#pragma once

#include <bitset>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "proto/sampling/token.h"
#include "router/text/marked_text.h"

namespace tandem {

// A token that is found in the text as a whole, before BPE runs.
struct AddedToken {
  std::string content;
  TokenId id = 0;
  bool special = false;
  // It is not special, but like a special token it is never recognised in a request's own text.
  bool is_markup = false;
  bool normalized = false;   // Sought after normalization, not before.
  bool single_word = false;  // Not found next to a word character.
  bool lstrip = false;       // Swallows the white space before it.
  bool rstrip = false;       // Swallows the white space after it.
};

// Cuts a text at added tokens: the leftmost first, and of those the longest.
class AddedTokenFinder {
 public:
  struct Part {
    TextSpan text;                      // Ordinary text, perhaps empty.
    const AddedToken* token = nullptr;  // The token that follows the text; null in the last part.
  };

  void Add(AddedToken token);

  // No special token is found where it overlaps one of `literal_spans`. Once there are more than
  // `max_tokens`, the search ends, and the last part is the rest of the text.
  std::vector<Part> Cut(std::string_view text, std::span<const TextSpan> literal_spans,
                        size_t max_tokens) const;

 private:
  // The longest token that begins `text`, of the special ones only those up to `max_special` bytes.
  const AddedToken* Longest(std::string_view text, size_t max_special) const;

  std::vector<AddedToken> tokens_;
  // A trie over the tokens' bytes, with its root at node 0.
  absl::flat_hash_map<uint64_t, uint32_t> children_;  // Keyed by node * 256 + byte.
  std::vector<int> token_of_node_ = {-1};             // An index into tokens_, or -1.
  std::bitset<256> first_bytes_;
};

}  // namespace tandem
