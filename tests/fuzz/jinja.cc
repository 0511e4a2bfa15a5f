// A chat template, rendered for a conversation with tools.

#include <nlohmann/json.hpp>

#include "tests/fuzz/fuzz.h"
#include "tests/status_helpers.h"

namespace tandem {

void Fuzz(std::string_view input) {
  static const Json kChat = Must(ParseJson(R"({"messages": [
      {"role": "system", "content": "Be brief."}, {"role": "user", "content": " Café <think>?\n"},
      {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [{"id": "1",
       "type": "function", "function": {"name": "f", "arguments": {"a": [1, 2.5, null]}}}]},
      {"role": "tool", "tool_call_id": "1", "content": "3"}],
      "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]})",
                                           "the chat"));
  Scratch().Write("chat_template.jinja", input);
  const auto chat_template = ChatTemplate::Load(Scratch().path(), "");
  if (!chat_template.ok()) return;
  const auto prompt = (*chat_template)
                          ->Render({.messages = &kChat["messages"],
                                    .tools = &kChat["tools"],
                                    .continue_final_message = input.size() % 8 == 0});
  if (!prompt.ok()) return;
  size_t end = 0;
  for (const TextSpan& span : prompt->literal_spans) {
    CHECK(end <= span.begin && span.begin <= span.end && span.end <= prompt->text.size());
    end = span.end;
  }
}

}  // namespace tandem
