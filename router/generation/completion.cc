#include "router/generation/completion.h"

#include <algorithm>
#include <utility>

namespace tandem {

Completion::Completion(Detokenizer detokenizer, std::vector<std::string> stop_strings,
                       std::vector<TokenId> end_tokens)
    : detokenizer_(std::move(detokenizer)),
      stops_(std::move(stop_strings)),
      end_tokens_(std::move(end_tokens)) {}

void Completion::Add(TokenId token, Limits limits, v1::GenerateResponse& response) {
  const bool is_end = std::ranges::find(end_tokens_, token) != end_tokens_.end();
  const bool ends = is_end || limits.grammar_complete || limits.length_reached;
  std::string decoded = is_end ? "" : detokenizer_.Add(token);
  if (ends) decoded += detokenizer_.Finish();
  std::string text = stops_.Add(decoded);

  if (stops_.matched()) {
    response.set_finish_reason(v1::FINISH_REASON_STOP);
    response.set_stop_string(*stops_.matched());
  } else if (ends) {
    text += stops_.Finish();
    const bool stopped = is_end || limits.grammar_complete;
    response.set_finish_reason(stopped ? v1::FINISH_REASON_STOP : v1::FINISH_REASON_LENGTH);
    if (is_end) response.set_stop_token(token);
  }
  response.set_text(std::move(text));
}

}  // namespace tandem
