#include "router/request/chat_prompt.h"

#include <ctime>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/files.h"
#include "router/text/invalid.h"

namespace tandem {
namespace {

// An empty `text` is an empty object.
absl::StatusOr<Json> ParseObject(const std::string& text, const std::string& field) {
  if (text.empty()) return Json::object();
  ASSIGN_OR_RETURN(Json object, ParseJson(text, field));
  if (!object.is_object()) return Invalid(field, " must be a JSON object");
  return object;
}

// Templates need an object. But clients send back whatever the model wrote, even if it was cut off
// or is no JSON, and a refusal would end their conversation. Such text is shown as a string.
Json ArgumentsForTemplate(const std::string& text) {
  if (absl::StripAsciiWhitespace(text).empty()) return Json::object();
  absl::StatusOr<Json> value = ParseJson(text, "arguments");
  // Some clients encode the object twice.
  if (value.ok() && value->is_string()) value = ParseJson(value->get<std::string>(), "arguments");
  if (value.ok() && value->is_null()) return Json::object();
  if (value.ok() && value->is_object()) return *std::move(value);
  return {{"malformed_arguments", text}};
}

absl::StatusOr<Json> CallForTemplate(const v1::ToolCall& call, const std::string& field) {
  if (call.name().empty()) return Invalid(field, " has no name");
  // The prompt may repeat the name for each of any number of results.
  constexpr size_t kMaxNameBytes = 256;
  if (call.name().size() > kMaxNameBytes) {
    return Invalid(field, " has a name of ", call.name().size(), " bytes; the limit is ",
                   kMaxNameBytes);
  }
  Json entry = Json::object();
  if (!call.id().empty()) entry["id"] = call.id();
  entry["type"] = "function";
  entry["function"] = {{"name", call.name()},
                       {"arguments", ArgumentsForTemplate(call.arguments_json())}};
  return entry;
}

// Templates test whether a key is there, so an empty field gets none.
absl::StatusOr<Json> MessageForTemplate(const v1::Message& message, const std::string& field,
                                        const OutputFormat& format) {
  const std::string& role = message.role();
  if (role.empty()) return Invalid(field, " has no role");
  if (role != "assistant" && (!message.tool_calls().empty() || !message.reasoning().empty())) {
    return Invalid(field, " has tool_calls or reasoning, so its role must be \"assistant\"");
  }
  Json entry = {{"role", role == "developer" && !format.developer_role ? "system" : role},
                {"content", message.content()}};
  if (!message.name().empty()) entry["name"] = message.name();
  if (!message.tool_call_id().empty()) entry["tool_call_id"] = message.tool_call_id();
  if (!message.reasoning().empty()) entry["reasoning_content"] = message.reasoning();
  for (int i = 0; i < message.tool_calls_size(); ++i) {
    ASSIGN_OR_RETURN(Json call, CallForTemplate(message.tool_calls(i),
                                                absl::StrCat(field, ".tool_calls[", i, "]")));
    entry["tool_calls"].push_back(std::move(call));
  }
  return entry;
}

// Fills in which of `tools` may be called, and how.
absl::Status ChooseTools(const v1::Chat& chat, const Json& tools, OutputPlan& plan) {
  ASSIGN_OR_RETURN(plan.tools, ReadTools(tools));
  const v1::ToolChoice& choice = chat.tool_choice();
  if (!v1::ToolMode_IsValid(choice.mode())) {
    return Invalid("tool_choice.mode is ", static_cast<int>(choice.mode()), ", which is unknown");
  }
  plan.call_required = choice.mode() == v1::TOOL_MODE_REQUIRED;
  plan.single_call = choice.single_call() || !choice.name().empty();
  if (plan.call_required && plan.tools.empty()) {
    return Invalid("tool_choice requires a call, but tools_json has no tools");
  }
  if (plan.call_required && chat.continue_final_message()) {
    return Invalid("tool_choice requires a call, which conflicts with continue_final_message");
  }
  if (choice.mode() == v1::TOOL_MODE_NONE) plan.tools.clear();
  if (choice.name().empty()) return absl::OkStatus();
  if (!plan.call_required) return Invalid("tool_choice.name needs the mode TOOL_MODE_REQUIRED");
  std::erase_if(plan.tools, [&](const Tool& tool) { return tool.name != choice.name(); });
  if (plan.tools.empty()) {
    return Invalid("tool_choice.name is \"", absl::CHexEscape(choice.name().substr(0, 200)),
                   "\"; tools_json has no function of that name");
  }
  return absl::OkStatus();
}

// The template's variables, with the request's own add_generation_prompt among them.
absl::StatusOr<Json> TemplateArguments(const v1::Chat& chat) {
  ASSIGN_OR_RETURN(Json arguments, ParseObject(chat.template_args_json(), "template_args_json"));
  if (!chat.has_add_generation_prompt()) return arguments;
  const Json wanted = chat.add_generation_prompt();
  if (arguments.value("add_generation_prompt", wanted) != wanted) {
    return Invalid("add_generation_prompt is ", wanted.dump(),
                   ", but template_args_json says otherwise; drop one of them");
  }
  arguments["add_generation_prompt"] = wanted;
  return arguments;
}

// Whether `prompt`, which `input` rendered to, would be another at another time.
bool ShowsTheTime(const ChatTemplate& chat_template, ChatInput input, std::string_view prompt) {
  // 400 days, 13 hours, a minute and a second change every field of a date.
  input.unix_time += ((400 * 24 + 13) * 60 + 1) * 60 + 1;
  const absl::StatusOr<MarkedText> later = chat_template.Render(input);
  return !later.ok() || later->text != prompt;
}

}  // namespace

absl::StatusOr<ChatPrompt> BuildChatPrompt(const v1::Chat& chat, const ServedModel& model,
                                           ChatContext context) {
  RETURN_IF_ERROR(model.chat_template.status());
  const ChatTemplate& chat_template = **model.chat_template;
  const OutputFormat& format = model.output_format;
  if (chat.messages().empty()) return Invalid("messages is empty");
  Json messages = Json::array();
  for (const v1::Message& message : chat.messages()) {
    const std::string field = absl::StrCat("messages[", messages.size(), "]");
    ASSIGN_OR_RETURN(Json entry, MessageForTemplate(message, field, format));
    messages.push_back(std::move(entry));
  }
  ASSIGN_OR_RETURN(Json arguments, TemplateArguments(chat));
  ASSIGN_OR_RETURN(Json tools,
                   ParseJson(chat.tools_json().empty() ? "[]" : chat.tools_json(), "tools_json"));

  ChatPrompt prompt = {.unix_time = chat.has_unix_time() ? chat.unix_time() : std::time(nullptr),
                       .output = {.raw = chat.raw_output(), .framing = format.framing}};
  OutputPlan& plan = prompt.output;
  RETURN_IF_ERROR(ChooseTools(chat, tools, plan));
  const ExpectedReply expected = plan.call_required   ? ExpectedReply::kCall
                                 : context.wants_json ? ExpectedReply::kJson
                                                      : ExpectedReply::kText;
  if (format.calls) format.calls->PrepareTools(tools);
  const Json* offered = plan.tools.empty() ? nullptr : &tools;
  const Json* template_tools = PrepareMessages(format, offered, expected, messages);
  if (template_tools && plan.call_required && format.tool_choice_variable) {
    arguments.emplace("tool_choice", "required");
  }
  const ChatInput input = {.messages = &messages,
                           .tools = template_tools,
                           .arguments = &arguments,
                           .continue_final_message = chat.continue_final_message(),
                           .unix_time = prompt.unix_time};
  ASSIGN_OR_RETURN(MarkedText text, chat_template.Render(input));
  if (context.resumes && !chat.has_unix_time() && ShowsTheTime(chat_template, input, text.text)) {
    return Invalid(
        "resume_tokens needs the unix_time that the first response gave, since the model's chat "
        "template shows the date");
  }
  if (input.tools) {
    RETURN_IF_ERROR(CheckToolsAreUsable(chat_template, format, input, text.text));
  } else {
    RETURN_IF_ERROR(CheckCallsAreShown(chat_template, input, text.text));
  }
  if (offered) plan.calls = format.calls;
  plan.reasoning =
      chat.continue_final_message()
          ? ReasoningAfterPrefill(format, text.text, chat.messages().rbegin()->content())
          : ReasoningAfterPrompt(format, text.text);

  if (model.options.allow_special_tokens) text.literal_spans.clear();
  prompt.text = std::move(text);
  return prompt;
}

}  // namespace tandem
