#include "router/request/completion.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"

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
      parser_(plan, options.call_id_seed, StopMatcher(options.stops, options.keep_stop)),
      options_(std::move(options)) {
  if (plan.calls && plan.calls->answers_in_reasoning() && !plan.constrained) lone_reasoning_ = "";
}

// An agent that got no text and no call would be left with nothing to show.
void Completion::AnswerWithLoneReasoning(bool is_end, OutputPiece& piece) {
  *lone_reasoning_ += piece.reasoning;
  if (!piece.text.empty() || !piece.calls.empty() || parser_.stops().matched() ||
      lone_reasoning_->size() > kMaxHeldBytes) {
    lone_reasoning_.reset();
  } else if (is_end) {
    piece.text = *lone_reasoning_;
  }
}

absl::Status Completion::Add(TokenId token, Limits limits, v1::GenerateResponse& response) {
  const bool is_end = std::ranges::count(options_.end_tokens, token) > 0;
  const bool ends = is_end || limits.grammar_complete || limits.length_reached;
  const bool is_control = tokenizer_->IsSpecial(token) && !markers_.contains(token);
  const bool is_text = options_.keep_special || !is_control;
  std::string text = is_text && (!is_end || options_.keep_stop) ? detokenizer_.Add(token) : "";
  if (ends) text += detokenizer_.Finish();
  StopMatcher& stops = parser_.stops();
  stops.set_enabled(++length_ > options_.min_tokens);
  OutputPiece piece = ends ? parser_.Finish(text) : parser_.Add(text);
  if (lone_reasoning_) AnswerWithLoneReasoning(is_end, piece);
  Release(std::move(piece), response);
  if (check_) {
    if (!is_end && !is_control) check_->Add(text);
    const bool is_whole = (limits.grammar_complete || parser_.done()) && !stops.matched();
    if (ends || is_whole || stops.matched()) {
      RETURN_IF_ERROR(check_->Finish(/*cut_short=*/!is_whole));
    }
  }

  if (stops.matched() || is_end || limits.grammar_complete || parser_.done()) {
    response.set_finish_reason(parser_.has_whole_calls() ? v1::FINISH_REASON_TOOL_CALLS
                                                         : v1::FINISH_REASON_STOP);
  } else if (limits.length_reached) {
    response.set_finish_reason(v1::FINISH_REASON_LENGTH);
  }
  if (stops.matched()) {
    response.set_stop_string(*stops.matched());
  } else if (is_end) {
    response.set_stop_token(token);
  }
  return absl::OkStatus();
}

}  // namespace tandem
