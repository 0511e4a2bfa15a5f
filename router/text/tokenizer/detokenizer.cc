#include "router/text/tokenizer/detokenizer.h"

#include <string_view>
#include <utility>

#include "router/text/tokenizer/unicode.h"

namespace tandem {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, Options options)
    : tokenizer_(&tokenizer),
      keep_special_(options.keep_special),
      strip_next_token_(options.starts_text && tokenizer.decoding().strips_first_token),
      spaces_to_strip_(options.starts_text ? tokenizer.decoding().stripped_spaces : 0) {}

std::string Detokenizer::Add(TokenId id) {
  std::string_view piece = tokenizer_->Piece(id);
  if (piece.empty() || (!keep_special_ && tokenizer_->IsSpecial(id))) return "";
  for (; spaces_to_strip_ > 0 && piece.starts_with(' '); --spaces_to_strip_) piece.remove_prefix(1);
  if (!piece.empty()) spaces_to_strip_ = 0;
  if (std::exchange(strip_next_token_, false)) {
    while (piece.starts_with(' ')) piece.remove_prefix(1);
  }
  pending_ += piece;
  return Release(/*at_end=*/false);
}

std::string Detokenizer::Finish() { return Release(/*at_end=*/true); }

std::string Detokenizer::Release(bool at_end) {
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const Utf8Char next = FirstChar(rest);
    if (next.kind == Utf8Char::kValid) {
      text += rest.substr(0, next.size);
      rest.remove_prefix(next.size);
    } else if (next.kind == Utf8Char::kInvalid || at_end) {
      text += "\uFFFD";
      rest.remove_prefix(tokenizer_->decoding().byte_fallback ? 1 : next.size);
    } else {
      break;
    }
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

}  // namespace tandem
