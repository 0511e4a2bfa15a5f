#pragma once

#include <map>
#include <memory>
#include <vector>

#include "proto/sampling/token.h"
#include "router/sampling/grammar/grammar.h"
#include "router/text/output/output_format.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {

// The markers of a plan, such as </think>, that the tokenizer holds as special tokens. Unlike other
// special tokens, they count as their text for the parser and for the grammar.
class SpecialMarkers {
 public:
  SpecialMarkers() = default;
  SpecialMarkers(const OutputPlan& plan, const Tokenizer& tokenizer);

  bool contains(TokenId token) const { return spellings_.contains(token); }

  // Makes `grammar` allow each marker's token wherever it allows the marker's text.
  std::unique_ptr<GrammarState> AllowIn(std::unique_ptr<GrammarState> grammar) const;

 private:
  class Grammar;

  std::map<TokenId, std::vector<TokenId>>
      spellings_;  // Each marker as ordinary tokens; empty if it cannot be written so.
};

}  // namespace tandem
