#include "router/text/output/reasoning_calls.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "router/text/output/argument_value.h"

namespace tandem {

ReasoningCalls::ReasoningCalls(const OutputPlan& plan) : single_call_(plan.single_call) {
  if (!plan.calls || plan.reasoning == Reasoning::kNone || plan.call_required || plan.constrained) {
    return;
  }
  std::vector<Tool> tools;
  std::ranges::remove_copy_if(plan.tools, std::back_inserter(tools), &Tool::strict);
  // A parser of a single call would ignore any reasoning after it.
  parser_ = plan.calls->NewParser(tools, /*single_call=*/false);
}

void ReasoningCalls::Add(std::string_view text, std::string& reasoning) {
  if (!parser_) {
    reasoning += text;
    return;
  }
  for (const char c : text) {
    held_ += c;
    OutputPiece piece;
    parser_->Add({&c, 1}, piece);
    Follow(std::move(piece), reasoning);
  }
}

void ReasoningCalls::End(std::string& reasoning) {
  if (!parser_) return;
  OutputPiece piece;
  std::exchange(parser_, nullptr)->Finish(piece);
  Follow(std::move(piece), reasoning);
  const auto is_whole = [](const CallPiece& call) { return IsJson(call.arguments); };
  if (calls_.empty() || !std::ranges::all_of(calls_, is_whole)) Release(reasoning);
}

void ReasoningCalls::Release(std::string& reasoning) {
  reasoning += held_;
  held_.clear();
  calls_.clear();
}

std::vector<CallPiece> ReasoningCalls::Take() {
  held_.clear();
  if (single_call_ && calls_.size() > 1) calls_.resize(1);
  return std::exchange(calls_, {});
}

void ReasoningCalls::Follow(OutputPiece piece, std::string& reasoning) {
  bool is_thought = held_.size() >= kMaxHeldBytes;
  if (calls_.empty() && held_.starts_with(piece.text)) {
    reasoning += piece.text;
    held_.erase(0, piece.text.size());
  } else if (!piece.text.empty()) {
    is_thought = true;
  }
  for (CallPiece& call : piece.calls) {
    if (!call.name.empty()) {
      call.index = calls_.size();
      calls_.push_back(std::move(call));
    } else if (!calls_.empty()) {
      calls_.back().arguments += call.arguments;
    } else {
      is_thought = true;  // The rest of a call that was too long to hold.
    }
  }
  if (is_thought) Release(reasoning);
}

}  // namespace tandem
