#pragma once

#include <string>
#include <vector>

#include "proto/sampling/token.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {

// All that grammars need to know of a model's tokens.
struct GrammarVocabulary {
  // `vocab_size` is the model's, and may differ from the tokenizer's.
  static GrammarVocabulary Of(const Tokenizer& tokenizer, int vocab_size,
                              std::vector<TokenId> end_tokens);

  // The bytes of each token. Special tokens and end tokens match no text, so theirs are empty.
  std::vector<std::string> pieces;
  std::vector<TokenId> end_tokens;
};

}  // namespace tandem
