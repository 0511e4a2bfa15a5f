#pragma once

#include <string>

#include "proto/sampling/token.h"
#include "router/text/tokenizer/tokenizer.h"

namespace tandem {

// Turns one sequence's tokens into text as they come, in linear time. Every string returned is
// valid UTF-8: a character waits for its last byte, and invalid bytes become U+FFFD.
class Detokenizer {
 public:
  struct Options {
    // Strips a leading space if the tokenizer's decoder does. False to continue a raw prompt.
    bool starts_text = false;
    bool keep_special = false;
  };

  // `tokenizer` must outlive this.
  Detokenizer(const Tokenizer& tokenizer, Options options);

  // The text that `id` completes, perhaps none.
  std::string Add(TokenId id);

  // U+FFFD if the tokens ended inside a character.
  std::string Finish();

 private:
  std::string Release(bool at_end);

  const Tokenizer* tokenizer_;
  bool keep_special_;
  bool strip_next_token_;
  int spaces_to_strip_;
  std::string pending_;  // The first bytes of a character.
};

}  // namespace tandem
