#include "router/generation/inference.h"

#include <utility>

namespace tandem {

void AppendResponse(v1::GenerateResponse piece, v1::GenerateResponse& whole) {
  whole.mutable_text()->append(piece.text());
  whole.mutable_reasoning()->append(piece.reasoning());
  for (v1::ToolCall& call : *piece.mutable_tool_calls()) {
    if (call.index() < whole.tool_calls_size()) {
      whole.mutable_tool_calls(call.index())
          ->mutable_arguments_json()
          ->append(call.arguments_json());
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
