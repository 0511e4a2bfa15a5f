#include "router/generation/completion.h"

#include <algorithm>
#include <utility>

namespace tandem {
namespace {

void Release(OutputPiece piece, v1::GenerateResponse& response) {
  response.set_text(std::move(piece.text));
  response.set_reasoning(std::move(piece.reasoning));
  for (CallPiece& call : piece.calls) {
    v1::ToolCall& entry = *response.add_tool_calls();
    entry.set_index(call.index);
    entry.set_id(std::move(call.id));
    entry.set_name(std::move(call.name));
    entry.set_arguments_json(std::move(call.arguments));
  }
}

}  // namespace

Completion::Completion(const Tokenizer& tokenizer, const OutputPlan& plan, Options options)
    : tokenizer_(&tokenizer),
      markers_(plan, tokenizer),
      detokenizer_(tokenizer, {.starts_text = options.starts_text, .keep_special = true}),
      stops_(std::move(options.stop_strings)),
      parser_(plan, options.call_id_seed),
      end_tokens_(std::move(options.end_tokens)) {}

void Completion::Add(TokenId token, Limits limits, v1::GenerateResponse& response) {
  const bool is_end = std::ranges::find(end_tokens_, token) != end_tokens_.end();
  const bool ends = is_end || limits.grammar_complete || limits.length_reached;
  const bool has_text = !is_end && (!tokenizer_->IsSpecial(token) || markers_.contains(token));
  std::string decoded = has_text ? detokenizer_.Add(token) : "";
  if (ends) decoded += detokenizer_.Finish();
  std::string text = stops_.Add(decoded);
  if (ends && !stops_.matched()) text += stops_.Finish();
  Release(ends || stops_.matched() ? parser_.Finish(text) : parser_.Add(text), response);

  if (stops_.matched() || is_end || limits.grammar_complete || parser_.done()) {
    response.set_finish_reason(parser_.has_whole_calls() ? v1::FINISH_REASON_TOOL_CALLS
                                                         : v1::FINISH_REASON_STOP);
  } else if (limits.length_reached) {
    response.set_finish_reason(v1::FINISH_REASON_LENGTH);
  }
  if (stops_.matched()) {
    response.set_stop_string(*stops_.matched());
  } else if (is_end) {
    response.set_stop_token(token);
  }
}

}  // namespace tandem
