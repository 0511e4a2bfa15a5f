#include "router/sampling/grammar/grammar_vocabulary.h"

#include <algorithm>
#include <utility>

namespace tandem {

GrammarVocabulary GrammarVocabulary::Of(const Tokenizer& tokenizer, int vocab_size,
                                        std::vector<TokenId> end_tokens) {
  std::erase_if(end_tokens, [&](TokenId token) { return token < 0 || token >= vocab_size; });
  std::vector<std::string> pieces(vocab_size);
  for (TokenId token = 0; token < vocab_size; ++token) {
    if (tokenizer.IsSpecial(token) || std::ranges::count(end_tokens, token) > 0) continue;
    pieces[token] = tokenizer.Piece(token);
  }
  return {std::move(pieces), std::move(end_tokens)};
}

}  // namespace tandem
