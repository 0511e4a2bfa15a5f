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
  uint64_t Key(int end, int length) const;
  // How many tokens before `end` equal the last ones.
  int Agreement(int end) const;
  void Search();

  std::vector<TokenId> tokens_;
  size_t prompt_length_;
  // Where each run of one of kLengths last ended, short of the very end.
  absl::flat_hash_map<uint64_t, int> ends_;
  int source_ = 0;  // Of the next token of the passage that is being followed; 0 is none.
};

}  // namespace tandem
