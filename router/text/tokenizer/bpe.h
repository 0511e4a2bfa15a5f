#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "proto/sampling/token.h"

namespace tandem {

using Vocabulary = absl::flat_hash_map<std::string, TokenId>;

struct BpeSpec {
  Vocabulary vocabulary;
  std::vector<std::pair<std::string, std::string>> merges;  // The first has the best rank.
  std::optional<std::string> unknown_token;  // Without one, an unknown character is dropped.
  bool fuse_unknown = false;                 // A run of unknown characters is one token.
  bool byte_level = false;                   // Tokens are written as SpellBytes writes them.
  bool byte_fallback = false;                // An unknown character becomes tokens like <0xE2>.
  bool ignore_merges = false;                // A word in the vocabulary is one token.
  // In place of `merges`: any two tokens that spell a third join, and the lowest id does so first.
  bool merge_by_id = false;
};

// Byte-pair encoding of single words, in O(n log n). Thread-safe.
class Bpe {
 public:
  // Buffers that one thread reuses from word to word.
  class Scratch {
    friend class Bpe;
    struct Symbol {
      TokenId id;  // kNone once merged into its left neighbour.
      int32_t previous;
      int32_t next;
    };
    struct Candidate {
      uint64_t order;  // The rank in the high half, the left symbol's index in the low half.
      TokenId merged;
    };
    std::vector<Symbol> symbols_;
    std::vector<Candidate> heap_;
  };

  // Characters never merge into one of the `special` tokens.
  static absl::StatusOr<Bpe> Create(BpeSpec spec, absl::flat_hash_set<TokenId> special);

  // Appends the tokens of `word`, which is valid UTF-8, to `ids`.
  void Encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const;

  std::optional<TokenId> Find(std::string_view token) const;

 private:
  static constexpr TokenId kNone = -1;

  struct Merge {
    uint32_t rank;
    TokenId merged;
  };

  Bpe() = default;
  void AddMergesById();
  void AppendCharacters(std::string_view word, std::vector<TokenId>& ids) const;
  // Merges the tokens from ids[first] on, in place.
  void ApplyMerges(size_t first, Scratch& scratch, std::vector<TokenId>& ids) const;
  const Merge* FindMerge(TokenId left, TokenId right) const;

  BpeSpec spec_;  // Without its merges, which are in merges_.
  absl::flat_hash_set<TokenId> special_;
  absl::flat_hash_map<uint64_t, Merge> merges_;  // Keyed by the two ids.
  std::array<TokenId, 256> single_bytes_{};      // The token of a character of one byte.
  std::array<TokenId, 256> fallback_bytes_{};
  TokenId unknown_ = kNone;
};

}  // namespace tandem
