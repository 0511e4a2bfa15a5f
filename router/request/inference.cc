#include "router/request/inference.h"

#include <algorithm>
#include <utility>

namespace tandem {

void AppendResponse(v1::GenerateResponse piece, v1::GenerateResponse& whole) {
  whole.mutable_text()->append(piece.text());
  whole.mutable_reasoning()->append(piece.reasoning());
  for (v1::ToolCall& call : *piece.mutable_tool_calls()) {
    auto& calls = *whole.mutable_tool_calls();
    const auto begun = std::find_if(calls.rbegin(), calls.rend(), [&](const v1::ToolCall& other) {
      return other.index() == call.index();
    });
    if (begun != calls.rend()) {
      begun->mutable_arguments_json()->append(call.arguments_json());
    } else {
      *whole.add_tool_calls() = std::move(call);
    }
  }
  piece.clear_text();
  piece.clear_reasoning();
  piece.clear_tool_calls();
  whole.MergeFrom(piece);
}

}  // namespace tandem
