#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "proto/sampling/token.h"
#include "router/sampling/grammar/grammar.h"

namespace tandem {

// The settings that forbid tokens without a grammar. They reach a worker as masks, as a grammar
// does, and depend only on the output so far. Every id is within the vocabulary.
struct TokenRules {
  // A token that may not be drawn while the output is shorter than `until`.
  struct EarlyBan {
    TokenId token;
    uint32_t until;
  };

  bool empty() const { return allowed.empty() && banned_sequences.empty() && early_bans.empty(); }
  size_t bytes() const;

  int vocab_size = 0;
  std::vector<TokenId> allowed;  // Ascending. If there are any, no other token may be drawn.
  // The last token of each may not be drawn where the output ends with the others. None is empty.
  std::vector<std::vector<TokenId>> banned_sequences;
  std::vector<EarlyBan> early_bans;
};

// The state of an empty output that allows what both `rules` and `grammar` do. `grammar` may be
// null, and is returned as it is if there are no rules.
std::unique_ptr<GrammarState> ApplyTokenRules(std::shared_ptr<const TokenRules> rules,
                                              std::unique_ptr<GrammarState> grammar);

}  // namespace tandem
