#include "router/text/template/chat_template.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "router/text/invalid.h"
#include "router/text/template/interpreter.h"
#include "router/text/template/template_files.h"
#include "router/text/template/typescript_tools.h"

namespace tandem {
namespace {

namespace fs = std::filesystem;
using jinja::Dict;
using jinja::Text;
using jinja::Type;
using jinja::Value;
using jinja::Values;

constexpr std::string_view kStandardTokens[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                "pad_token", "cls_token", "mask_token"};

// Added to a message that is to be continued, to find its end in the prompt. Templates may look at
// the text, so it is the one that transformers adds, with its final space.
constexpr std::string_view kEndMarker = "CONTINUE_FINAL_MESSAGE_TAG ";

// A template prints this variable where no token may reach across. Its value is a noncharacter.
constexpr std::string_view kBreakVariable = "tandem_token_break";
constexpr std::string_view kBreak = "\uFDD0";

// A template that names one of these gets it: the tools as TypeScript, and as a field of a result,
// the value of its content if that is JSON.
constexpr std::string_view kTypeScriptVariable = "tools_ts_str";
constexpr std::string_view kContentJsonField = "tandem_content_json";

struct WantedExtras {
  bool typescript_tools = false;
  bool content_json = false;
};

absl::Status ToStatus(const jinja::Error& error, std::string_view what) {
  // An error may quote any amount of the request, so it is cut short.
  size_t size = std::min<size_t>(error.message.size(), 1000);
  if (size < error.message.size()) jinja::PreviousChar(error.message, size);
  const std::string message =
      absl::StrCat(error.message.substr(0, size), size < error.message.size() ? "..." : "");
  if (error.raised) return Invalid(what, " refuses the request: ", message);
  if (error.line == 0) return Invalid(what, ": ", message);
  return Invalid(what, ", line ", error.line, ": ", message);
}

Value RequestString(std::string_view bytes) {
  if (!jinja::IsUtf8(bytes)) jinja::Fail("the request holds a string that is not valid UTF-8");
  return Value(Text(bytes, /*marked=*/true));
}

Value FromJson(const Json& json) {
  const jinja::RecursionGuard guard;
  if (json.is_string()) return RequestString(json.get_ref<const std::string&>());
  if (json.is_boolean()) return Value::Bool(json.get<bool>());
  if (json.is_number_unsigned()) return Value::Integer(json.get<uint64_t>());
  if (json.is_number_integer()) return Value::Integer(json.get<int64_t>());
  if (json.is_number_float()) return Value::Float(json.get<double>());
  if (json.is_array()) {
    Values items;
    items.reserve(json.size());
    for (const Json& item : json) items.push_back(FromJson(item));
    return Value(std::move(items));
  }
  if (!json.is_object()) return Value::None();
  Dict dict;
  for (const auto& [key, field] : json.items()) dict.Set(RequestString(key), FromJson(field));
  return Value(std::move(dict));
}

Value WithField(const Value& object, std::string_view name, Value field) {
  Dict dict = object.dict();
  dict.Set(Value::Plain(name), std::move(field));
  return Value(std::move(dict));
}

Value FromMessage(const Json& json) {
  Value message = FromJson(json);
  const Value* role = message.dict().Find(Value::Plain("role"));
  const auto is_plain = [](char c) { return absl::ascii_isalpha(c) || c == '_'; };
  if (role == nullptr || !role->is(Type::kString) || !std::ranges::all_of(role->view(), is_plain)) {
    return message;
  }
  return WithField(message, "role", Value::Plain(role->view()));
}

void AddContentJson(const Json& json, Value& message) {
  const auto content = json.find("content");
  if (json.value("role", Json()) != "tool" || content == json.end() || !content->is_string())
    return;
  const absl::StatusOr<Json> value = ParseJson(content->get_ref<const std::string&>(), "content");
  if (value.ok()) message = WithField(message, kContentJsonField, FromJson(*value));
}

// Adds kEndMarker to the string `field` of `object`, or to the last text in a list of parts there.
// Returns that text as it was.
Value AddEndMarker(Value& object, std::string_view field) {
  const Value* found = object.dict().Find(Value::Plain(field));
  if (found != nullptr && found->is(Type::kString)) {
    Value text = *found;
    Value longer = text;
    longer.Append(Text(kEndMarker, /*marked=*/true));
    object = WithField(object, field, std::move(longer));
    return text;
  }
  if (found != nullptr && found->is(Type::kList) && field == "content") {
    Values parts = found->items();
    for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
      if (!part->is(Type::kDict) || part->dict().Find(Value::Plain("text")) == nullptr) continue;
      Value text = AddEndMarker(*part, "text");
      object = WithField(object, field, Value(std::move(parts)));
      return text;
    }
  }
  jinja::Fail("continue_final_message is set, but the final message has no text to continue");
}

Text CutAtEndMarker(const Text& prompt, const Text& final_text) {
  const size_t at = jinja::FindLast(prompt.view(), absl::StripTrailingAsciiWhitespace(kEndMarker));
  if (at == jinja::kNowhere ||
      jinja::Find(prompt.view(), Strip(final_text, jinja::Side::kBoth).view()) == jinja::kNowhere) {
    jinja::FailAt(0, "continue_final_message is set, but the template drops or rewrites the text",
                  " of the final message");
  }
  const bool trimmed = !prompt.view().substr(at).starts_with(kEndMarker);
  return trimmed ? Strip(prompt.Sub(0, at), jinja::Side::kRight) : prompt.Sub(0, at);
}

bool IsPresent(const Json* json) { return json != nullptr && !json->is_null(); }

absl::Status CheckObjects(const Json& list, std::string_view name) {
  if (!list.is_array()) return Invalid(name, " must be an array, not ", list.type_name());
  for (size_t i = 0; i < list.size(); ++i) {
    if (!list[i].is_object()) {
      return Invalid(name, "[", i, "] must be an object, not ", list[i].type_name());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckInput(const ChatInput& input, const SpecialTokens& tokens) {
  if (!IsPresent(input.messages) || input.messages->empty()) {
    return Invalid("messages is empty; give at least one");
  }
  RETURN_IF_ERROR(CheckObjects(*input.messages, "messages"));
  if (IsPresent(input.tools)) {
    RETURN_IF_ERROR(CheckObjects(*input.tools, "tools"));
  }
  if (!IsPresent(input.arguments)) return absl::OkStatus();
  if (!input.arguments->is_object()) {
    return Invalid("the template arguments must be an object, not ", input.arguments->type_name());
  }
  for (const auto& [name, value] : input.arguments->items()) {
    if (name == "messages" || name == "tools" || name == "continue_final_message" ||
        name == kBreakVariable || tokens.contains(name) ||
        std::ranges::count(kStandardTokens, name) > 0) {
      return Invalid("the template argument '", name, "' is reserved; leave it out");
    }
    if (name != "add_generation_prompt") continue;
    if (!value.is_boolean()) return Invalid(name, " must be a boolean, not ", value.type_name());
    if (value.get<bool>() && input.continue_final_message) {
      return Invalid("add_generation_prompt and continue_final_message cannot both be true");
    }
  }
  return absl::OkStatus();
}

Text RenderPrompt(const jinja::Program& program, const SpecialTokens& tokens, WantedExtras extras,
                  const ChatInput& input) {
  Values messages;
  for (const Json& message : *input.messages) {
    messages.push_back(FromMessage(message));
    if (extras.content_json) AddContentJson(message, messages.back());
  }
  const Value final_text =
      input.continue_final_message ? AddEndMarker(messages.back(), "content") : Value();

  Dict variables;
  for (const auto& [name, token] : tokens) variables.Set(Value::Plain(name), Value::Plain(token));
  variables.Set(Value::Plain("messages"), Value(std::move(messages)));
  variables.Set(Value::Plain("tools"),
                IsPresent(input.tools) ? FromJson(*input.tools) : Value::None());
  if (extras.typescript_tools && IsPresent(input.tools) && !input.tools->empty()) {
    const std::optional<std::string> declared = ToolsAsTypeScript(*input.tools);
    if (declared) variables.Set(Value::Plain(kTypeScriptVariable), RequestString(*declared));
  }
  variables.Set(Value::Plain(kBreakVariable), Value::Plain(kBreak));
  variables.Set(Value::Plain("documents"), Value::None());
  variables.Set(Value::Plain("add_generation_prompt"), Value::Bool(!input.continue_final_message));
  if (IsPresent(input.arguments)) {
    for (const auto& [name, value] : input.arguments->items()) {
      variables.Set(RequestString(name), FromJson(value));
    }
  }

  Text prompt = jinja::Run(program, variables, input.unix_time);
  if (input.continue_final_message) return CutAtEndMarker(prompt, final_text.text());
  return prompt;
}

// Turns each kBreak that the template itself wrote into one of the prompt's breaks.
MarkedText TakeBreaks(const MarkedText& prompt) {
  MarkedText result;
  const std::string_view text = prompt.text;
  const auto copy_unmarked = [&](std::string_view rest) {
    for (size_t at = 0; (at = rest.find(kBreak)) != rest.npos;) {
      result.text += rest.substr(0, at);
      result.breaks.push_back(result.text.size());
      rest.remove_prefix(at + kBreak.size());
    }
    result.text += rest;
  };
  size_t copied = 0;
  for (const auto [begin, end] : prompt.literal_spans) {
    copy_unmarked(text.substr(copied, begin - copied));
    result.literal_spans.push_back({result.text.size(), result.text.size() + end - begin});
    result.text += text.substr(begin, end - begin);
    copied = end;
  }
  copy_unmarked(text.substr(copied));
  return result;
}

bool HasCalls(const Json& messages) {
  return std::any_of(messages.begin(), messages.end(), [](const Json& message) {
    return message.contains("tool_calls") && !message["tool_calls"].empty();
  });
}

absl::StatusOr<jinja::Program> CompileSource(const TemplateSource& source) {
  try {
    return jinja::Compile(source.text);
  } catch (const jinja::Error& error) {
    return ToStatus(error, source.origin);
  }
}

}  // namespace

struct ChatTemplate::Contents {
  std::string source;
  jinja::Program program;
  std::optional<jinja::Program> tool_program;
  // If so, it also renders chats that have earlier calls but no tools.
  bool tool_program_is_built_in = false;
  bool has_breaks = false;
  WantedExtras extras;
  SpecialTokens tokens;
};

ChatTemplate::ChatTemplate(std::unique_ptr<const Contents> contents)
    : contents_(std::move(contents)) {}

ChatTemplate::~ChatTemplate() = default;

absl::StatusOr<std::unique_ptr<ChatTemplate>> ChatTemplate::Load(const fs::path& model_folder,
                                                                 const fs::path& override_file) {
  ASSIGN_OR_RETURN(TemplateFiles files, ReadTemplateFiles(model_folder, override_file));
  auto contents = std::make_unique<Contents>();
  contents->source = files.usual.text;
  contents->has_breaks = absl::StrContains(contents->source, kBreakVariable);
  contents->extras = {.typescript_tools = absl::StrContains(contents->source, kTypeScriptVariable),
                      .content_json = absl::StrContains(contents->source, kContentJsonField)};
  ASSIGN_OR_RETURN(contents->program, CompileSource(files.usual));
  if (files.tool_use) {
    ASSIGN_OR_RETURN(contents->tool_program, CompileSource(*files.tool_use));
  }
  contents->tool_program_is_built_in = files.tool_use_is_built_in;
  contents->tokens = std::move(files.tokens);
  return std::unique_ptr<ChatTemplate>(new ChatTemplate(std::move(contents)));
}

absl::StatusOr<MarkedText> ChatTemplate::Render(const ChatInput& input) const {
  RETURN_IF_ERROR(CheckInput(input, contents_->tokens));
  const bool uses_tools =
      IsPresent(input.tools) || (contents_->tool_program_is_built_in && HasCalls(*input.messages));
  const jinja::Program& program =
      uses_tools && contents_->tool_program ? *contents_->tool_program : contents_->program;
  jinja::usage = {};
  try {
    MarkedText prompt = RenderPrompt(program, contents_->tokens, contents_->extras, input).Export();
    if (contents_->has_breaks) return TakeBreaks(prompt);
    return prompt;
  } catch (const jinja::Error& error) {
    return ToStatus(error, "the chat template");
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("out of memory while rendering the chat template");
  }
}

std::string_view ChatTemplate::source() const { return contents_->source; }

}  // namespace tandem
