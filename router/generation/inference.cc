#include "router/generation/inference.h"

#include <utility>

namespace tandem {
namespace {

class SeparateChoices final : public ChoiceSource {
 public:
  SeparateChoices(Inference& inference, v1::GenerateRequest request)
      : inference_(inference), request_(std::move(request)) {}

  CancelFunction Generate(uint32_t choice, std::shared_ptr<ResponseSink> sink) override {
    v1::GenerateRequest request = request_;
    request.set_choice(choice);
    return inference_.Generate(std::move(request), std::move(sink));
  }

 private:
  Inference& inference_;
  const v1::GenerateRequest request_;
};

}  // namespace

std::shared_ptr<ChoiceSource> Inference::Share(v1::GenerateRequest request) {
  return std::make_shared<SeparateChoices>(*this, std::move(request));
}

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
