#include "router/api/dialect/chat_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

std::string ReadTemplateArguments(const JsonField& body, const Thinking& thinking) {
  const JsonField given = body["chat_template_kwargs"];
  const JsonField inside = given["enable_thinking"];
  Json arguments = given.present() && given.json().is_object() ? given.json() : Json::object();
  // Some clients put enable_thinking beside chat_template_kwargs.
  if (const JsonField beside = body["enable_thinking"]; const auto thinks = beside.Bool()) {
    if (inside.present() && inside.json() != *thinks) {
      beside.Fail(absl::StrCat("contradicts ", inside.path()));
    }
    arguments["enable_thinking"] = *thinks;
  }
  // emplace leaves a variable that is set already as it is.
  if (thinking.enabled) arguments.emplace("enable_thinking", *thinking.enabled);
  const std::string effort = body["reasoning_effort"].String().value_or(thinking.effort);
  if (!effort.empty()) {
    const bool thinks = effort != "none";
    arguments.emplace("enable_thinking", thinks);
    if (thinks) arguments.emplace("reasoning_effort", effort);
  }
  return arguments.empty() ? "" : ToText(arguments);
}

}  // namespace

std::string ReadOneOf(const JsonField& field, std::initializer_list<std::string_view> choices) {
  std::string value = field.Required().String().value_or("");
  if (std::ranges::count(choices, value) > 0) return value;
  const auto last = choices.end() - 1;
  field.Expected(absl::StrCat(absl::StrJoin(choices.begin(), last, ", "),
                              choices.size() > 1 ? " or " : "", *last));
  return "";
}

std::string ReadTextPart(const JsonField& part) {
  const JsonField type = part["type"].Required();
  const std::optional<std::string> name = type.String();
  if (name == "refusal") return part["refusal"].Required().String().value_or("");
  if (name != "text" && name != "input_text" && name != "output_text") {
    type.Expected("text, the only kind of content supported");
  }
  return part["text"].Required().String().value_or("");
}

std::string ReadContent(const JsonField& content) {
  if (!content.is_array()) return content.String().value_or("");
  std::string text;
  const char* separator = "";
  content.ForEachItem([&](const JsonField& part) {
    absl::StrAppend(&text, std::exchange(separator, "\n"), ReadTextPart(part));
  });
  return text;
}

void AppendLine(std::string_view text, std::string& whole) {
  if (!whole.empty() && !text.empty()) whole += '\n';
  whole += text;
}

v1::Message& AddMessage(std::string_view role, const JsonField& source, v1::Chat& chat,
                        FieldNames& names) {
  std::string own_path = absl::StrCat("messages[", chat.messages_size(), "]");
  if (own_path != source.path()) names[std::move(own_path)] = source.path();
  v1::Message& message = *chat.add_messages();
  message.set_role(role);
  return message;
}

v1::Message& OpenTurn(std::string_view role, const JsonField& source, v1::Chat& chat,
                      FieldNames& names) {
  auto& messages = *chat.mutable_messages();
  if (!messages.empty() && messages.rbegin()->role() == role) return *messages.rbegin();
  return AddMessage(role, source, chat, names);
}

v1::ToolCall& AddToolCall(const JsonField& id, const JsonField& name, const JsonField& arguments,
                          v1::Message& message) {
  v1::ToolCall& call = *message.add_tool_calls();
  call.set_index(message.tool_calls_size() - 1);
  call.set_id(id.String().value_or(""));
  call.set_name(name.Required().String().value_or(""));
  const bool is_object = arguments.present() && arguments.json().is_object();
  call.set_arguments_json((is_object ? arguments.ObjectText() : arguments.String()).value_or("{}"));
  return call;
}

void ReadTemplateSettings(const JsonField& body, const Thinking& thinking, v1::Chat& chat) {
  chat.set_template_args_json(ReadTemplateArguments(body, thinking));
  if (const auto value = body["continue_final_message"].Bool()) {
    chat.set_continue_final_message(*value);
  }
  if (const auto value = body["add_generation_prompt"].Bool()) {
    chat.set_add_generation_prompt(*value);
  }
  if (const auto value = body["unix_time"].Integer(INT64_MIN, INT64_MAX)) {
    chat.set_unix_time(*value);
  }
  body["echo"].Unsupported("only /v1/completions repeats its prompt", false);
}

}  // namespace tandem
