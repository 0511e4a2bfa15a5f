#include "router/api/openai/responses_reader.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "router/api/dialect/chat_reader.h"
#include "router/api/dialect/constraint_reader.h"
#include "router/api/dialect/settings_reader.h"
#include "router/api/dialect/tool_offer.h"

namespace tandem {
namespace {

constexpr std::string_view kSendItAll =
    "Tandem stores no responses, so send the whole conversation in input: the earlier input, the "
    "items of each earlier output, and what is new";

// The name of the function that the model sees for a tool, which may be in a namespace.
std::string QualifiedName(const JsonField& name_space, const JsonField& name) {
  constexpr size_t kMaxNamespaceBytes = 128;  // It is copied for each of its tools.
  std::string prefix = name_space.String().value_or("");
  if (prefix.size() > kMaxNamespaceBytes) {
    name_space.Expected(absl::StrCat("at most ", kMaxNamespaceBytes, " bytes long"));
    return "";
  }
  if (!prefix.empty()) prefix += "__";
  return prefix + name.Required().String().value_or("");
}

// Of a call or a tool choice, which name their namespace themselves.
std::string QualifiedNameOf(const JsonField& item) {
  return QualifiedName(item["namespace"], item["name"]);
}

// Turns the items of `input` into messages. The items of one earlier output make one turn.
class InputReader {
 public:
  InputReader(v1::Chat& chat, FieldNames& names) : chat_(chat), names_(names) {}

  void AddText(std::string_view role, const JsonField& source, std::string text) {
    AddMessage(role, source, chat_, names_).set_content(std::move(text));
  }

  void ReadItem(const JsonField& item) {
    const JsonField type = item["type"];
    // A reference may be an id alone.
    const bool is_bare_id = item["id"].present() && !item["role"].present();
    const std::string kind = type.String().value_or(is_bare_id ? "item_reference" : "message");
    if (kind == "message") return ReadMessageItem(item);
    if (kind == "reasoning") return ReadReasoningItem(item);
    if (kind == "function_call" || kind == "custom_tool_call") return ReadCall(item, kind);
    if (kind == "function_call_output" || kind == "custom_tool_call_output") {
      return ReadResult(item);
    }
    if (kind == "item_reference") return item.Unsupported(kSendItAll);
    type.Expected(
        "message, reasoning, function_call, function_call_output, custom_tool_call or "
        "custom_tool_call_output");
  }

 private:
  v1::Message& AssistantTurn(const JsonField& item) {
    return OpenTurn("assistant", item, chat_, names_);
  }

  void ReadMessageItem(const JsonField& item) {
    const std::string role = ReadOneOf(item["role"], {"system", "developer", "user", "assistant"});
    if (role != "assistant") return AddText(role, item, ReadContent(item["content"].Required()));
    AppendLine(ReadContent(item["content"]), *AssistantTurn(item).mutable_content());
  }

  // The summary stands in for reasoning that has no text, as that of other servers may not.
  void ReadReasoningItem(const JsonField& item) {
    std::string text;
    const auto add = [&](const JsonField& part) {
      AppendLine(part["text"].Required().String().value_or(""), text);
    };
    item["content"].ForEachItem(add);
    if (text.empty()) item["summary"].ForEachItem(add);
    if (!text.empty()) AppendLine(text, *AssistantTurn(item).mutable_reasoning());
  }

  void ReadCall(const JsonField& item, std::string_view kind) {
    v1::ToolCall& call =
        AddToolCall(item["call_id"], item["name"], item["arguments"], AssistantTurn(item));
    call.set_name(QualifiedNameOf(item));
    if (kind == "custom_tool_call") {
      call.set_arguments_json(ToText({{"input", item["input"].Required().String().value_or("")}}));
    }
  }

  void ReadResult(const JsonField& item) {
    v1::Message& result = AddMessage("tool", item, chat_, names_);
    result.set_tool_call_id(item["call_id"].Required().String().value_or(""));
    result.set_content(ReadContent(item["output"].Required()));
  }

  v1::Chat& chat_;
  FieldNames& names_;
};

// Tools that OpenAI runs itself, or whose calls have a form that only its models know. Clients
// offer them by habit, so they are left out and not refused.
bool IsBuiltInTool(std::string_view type) {
  constexpr std::string_view kPrefixes[] = {
      "apply_patch",      "code_interpreter", "computer", "file_search",
      "image_generation", "local_shell",      "mcp",      "shell",
      "tool_search",      "web_search"};
  return std::ranges::any_of(kPrefixes, [&](std::string_view it) { return type.starts_with(it); });
}

// The schema of the function that stands for a custom tool. Its grammar is shown, not enforced.
Json CustomToolSchema(const JsonField& tool) {
  Json input = {{"type", "string"}};
  if (const auto grammar = tool["format"]["definition"].String()) {
    const std::string syntax = tool["format"]["syntax"].String().value_or("");
    input["description"] = absl::StrCat("Text that fits this ", syntax, " grammar:\n", *grammar);
  }
  Json schema = {{"type", "object"}};
  schema["properties"]["input"] = std::move(input);
  schema["required"] = Json::array({"input"});
  schema["additionalProperties"] = false;
  return schema;
}

// `name_space` is absent for a tool that stands alone.
void OfferTool(const JsonField& tool, const JsonField& name_space, ToolOffer& offer,
               ReplyOptions& reply) {
  const bool is_custom = ReadOneOf(tool["type"], {"function", "custom"}) == "custom";
  tool["function"].Unsupported("give its name, description and parameters in the tool itself");
  const std::string name = QualifiedName(name_space, tool["name"]);
  Json& function = offer.AddFlat(tool, "parameters");
  function["name"] = name;
  if (is_custom) function["parameters"] = CustomToolSchema(tool);
  if (is_custom || name_space.present()) {
    reply.tool_aliases[name] = {.name = tool["name"].String().value_or(""),
                                .name_space = name_space.String().value_or(""),
                                .is_custom = is_custom};
  }
}

void ReadResponsesToolChoice(const JsonField& choice, ToolOffer& offer) {
  if (!choice.present()) return;
  if (!choice.json().is_object()) {
    offer.SetMode(ReadOneOf(choice, {"none", "auto", "required"}));
  } else if (ReadOneOf(choice["type"], {"function", "custom", "allowed_tools"}) ==
             "allowed_tools") {
    offer.ReadAllowed(choice, QualifiedNameOf);
  } else {
    offer.Require(choice["name"], QualifiedNameOf(choice));
  }
}

// Returns the JSON array of the body's tools that were not left out.
std::string ReadResponsesTools(const JsonField& body, v1::Chat& chat, CompletionRequest& request) {
  ToolOffer offer;
  std::string kept;
  body["tools"].ForEachItem([&](const JsonField& tool) {
    const std::string type = tool["type"].Required().String().value_or("");
    if (!tool.present() || IsBuiltInTool(type)) return;
    absl::StrAppend(&kept, kept.empty() ? "" : ",", ToText(tool.json()));
    if (type != "namespace") return OfferTool(tool, tool["namespace"], offer, request.reply);
    const JsonField name_space = tool["name"].Required();
    tool["tools"].Required().ForEachItem(
        [&](const JsonField& member) { OfferTool(member, name_space, offer, request.reply); });
  });
  offer.set_single_call(body["parallel_tool_calls"].Bool() == false);
  ReadResponsesToolChoice(body["tool_choice"], offer);
  std::move(offer).MoveTo(chat, request.field_names);
  return absl::StrCat("[", kept, "]");
}

// The JSON object of the settings that a response repeats.
absl::Cord RepeatedSettings(const JsonField& body, std::string tools) {
  absl::Cord json(R"({"store":false,"tools":)");
  json.Append(std::move(tools));
  const auto repeat = [&](const char* name, const char* if_absent) {
    const JsonField field = body[name];
    json.Append(
        absl::StrCat(",\"", name, "\":", field.present() ? ToText(field.json()) : if_absent));
  };
  repeat("parallel_tool_calls", "true");
  repeat("tool_choice", R"("auto")");
  for (const char* name : {"instructions", "max_output_tokens", "metadata", "reasoning",
                           "temperature", "text", "top_p"}) {
    repeat(name, "null");
  }
  json.Append("}");
  return json;
}

void RefuseWhatResponsesLack(const JsonField& body) {
  RefuseChoiceFields(body);
  body["previous_response_id"].Unsupported(kSendItAll, "");
  body["conversation"].Unsupported(kSendItAll);
  body["prompt"].Unsupported("Tandem stores no prompts, so send instructions and input");
  body["messages"].Unsupported("send them as input");
  body["background"].Unsupported("Tandem stores no responses, so wait for it or stream it", false);
  body["include"].ForEachItem([](const JsonField& item) {
    if (item.String() == "message.output_text.logprobs") {
      item.Unsupported("use /v1/chat/completions for log probabilities");
    }
  });
}

void ReadResponsesFields(const JsonField& body, CompletionRequest& request) {
  RefuseWhatResponsesLack(body);
  FieldNames& names = request.field_names;
  names["prompt"] = names["messages"] = "input";
  names["max_tokens"] = "max_output_tokens";
  v1::Chat& chat = *request.prompts.emplace_back().mutable_chat();
  InputReader reader(chat, names);
  const JsonField instructions = body["instructions"];
  if (std::string text = instructions.String().value_or(""); !text.empty()) {
    reader.AddText("system", instructions, std::move(text));
  }
  if (const JsonField input = body["input"].Required(); input.is_array()) {
    input.ForEachItem([&](const JsonField& item) { reader.ReadItem(item); });
  } else {
    reader.AddText("user", input, input.String().value_or(""));
  }
  ReadTemplateSettings(body, {.effort = body["reasoning"]["effort"].String().value_or("")}, chat);
  request.reply.repeated_json = RepeatedSettings(body, ReadResponsesTools(body, chat, request));
  ReadMaxTokens(body["max_output_tokens"], *request.settings.mutable_stopping(), names);
  ReadOutputFormat(body["text"]["format"], request.settings, names);
}

}  // namespace

absl::StatusOr<CompletionRequest> ReadResponsesRequest(std::string_view body,
                                                       const RequestDefaults& defaults) {
  static constexpr std::string_view kOwnFields[] = {"input",
                                                    "instructions",
                                                    "max_output_tokens",
                                                    "previous_response_id",
                                                    "reasoning",
                                                    "reasoning_effort",
                                                    "text"};
  return ReadCompletionRequest(body, defaults, kOwnFields, ReadResponsesFields);
}

}  // namespace tandem
