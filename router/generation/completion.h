#pragma once

#include <string>
#include <vector>

#include "router/text/tokenizer/detokenizer.h"
#include "router/text/tokenizer/stop_matcher.h"
#include "tandem/v1/inference.pb.h"

namespace tandem {

// Turns an output's tokens into text and decides where it ends. What it releases is a function of
// the tokens so far, so replaying them restores it.
class Completion {
 public:
  // Reasons to end that lie outside the text.
  struct Limits {
    bool grammar_complete = false;
    bool length_reached = false;
  };

  Completion(Detokenizer detokenizer, std::vector<std::string> stop_strings,
             std::vector<TokenId> end_tokens);

  const std::vector<TokenId>& end_tokens() const { return end_tokens_; }

  // Gives `response` the text that the token releases and, if the output ends with it, the reason.
  // Reasons rank: stop string, grammar complete, end token, length.
  void Add(TokenId token, Limits limits, v1::GenerateResponse& response);

 private:
  Detokenizer detokenizer_;
  StopMatcher stops_;
  std::vector<TokenId> end_tokens_;
};

}  // namespace tandem
