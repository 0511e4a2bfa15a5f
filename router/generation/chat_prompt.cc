#include "router/generation/chat_prompt.h"

#include <ctime>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "proto/support/files.h"

namespace tandem {

absl::StatusOr<ChatPrompt> BuildChatPrompt(const v1::Chat& chat, const ServedModel& model) {
  RETURN_IF_ERROR(model.chat_template.status());
  if (chat.messages().empty()) return absl::InvalidArgumentError("messages is empty");
  if (!chat.tools_json().empty() || chat.has_tool_choice()) {
    return absl::UnimplementedError("tools are not implemented");
  }
  Json messages = Json::array();
  for (const v1::Message& message : chat.messages()) {
    if (message.role().empty()) return absl::InvalidArgumentError("a message has no role");
    messages.push_back({{"role", message.role()}, {"content", message.content()}});
  }
  Json arguments = Json::object();
  if (!chat.template_args_json().empty()) {
    ASSIGN_OR_RETURN(arguments, ParseJson(chat.template_args_json(), "template_args_json"));
    if (!arguments.is_object()) {
      return absl::InvalidArgumentError("template_args_json must be a JSON object");
    }
  }

  ChatPrompt prompt = {.unix_time = chat.has_unix_time() ? chat.unix_time() : std::time(nullptr)};
  const ChatInput input = {.messages = &messages,
                           .arguments = &arguments,
                           .continue_final_message = chat.continue_final_message(),
                           .unix_time = prompt.unix_time};
  ASSIGN_OR_RETURN(MarkedText text, (*model.chat_template)->Render(input));
  if (model.options.allow_special_tokens) text.literal_spans.clear();
  ASSIGN_OR_RETURN(prompt.tokens, model.tokenizer->EncodePrompt(text));
  return prompt;
}

}  // namespace tandem
