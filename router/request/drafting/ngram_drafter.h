#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "router/request/drafting/drafter.h"

namespace tandem {

// Finds the last few tokens earlier in the prompt or the output, and proposes what followed there.
class NgramDrafter : public Drafter {
 public:
  // Indexes the prompt, which is best done off the serving threads.
  explicit NgramDrafter(std::span<const TokenId> prompt);

  Proposal Propose(const Sampler& sampler, int limit) override;

 private:
  static constexpr std::array kLengths = {8, 4, 3, 2, 1};

  void Append(TokenId token);
  // A hash of the `length` tokens before `end`.
  uint64_t Key(int end, int length) const;
  // How many tokens before `end` equal the last ones.
  int Agreement(int end) const;
  void Search();

  std::vector<TokenId> tokens_;
  size_t prompt_length_;
  // By the hash of an n-gram: the index just past its last occurrence that has a token after it.
  absl::flat_hash_map<uint64_t, int> ends_;
  // The index of the next token of the earlier passage that the output is copying; 0 for none.
  int source_ = 0;
};

}  // namespace tandem
