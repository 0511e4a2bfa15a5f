#include "router/api/anthropic/messages_reader.h"

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "absl/strings/match.h"
#include "router/api/dialect/chat_reader.h"
#include "router/api/dialect/constraint_reader.h"
#include "router/api/dialect/settings_reader.h"
#include "router/api/dialect/tool_offer.h"

namespace tandem {
namespace {

std::string ReadSystem(const JsonField& system) {
  if (!system.is_array()) return system.String().value_or("");
  std::string text;
  system.ForEachItem([&](const JsonField& block) {
    const std::string part = ReadTextPart(block);
    // A client's note to Anthropic. It changes with each request, so no prefix would be shared.
    if (!part.starts_with("x-anthropic-billing-header")) AppendLine(part, text);
  });
  return text;
}

// Turns content blocks into messages. Blocks of one role that follow each other make one turn, and
// each tool result a turn of its own.
class TurnReader {
 public:
  TurnReader(v1::Chat& chat, FieldNames& names) : chat_(chat), names_(names) {}

  void Read(const JsonField& message) {
    const std::string role = ReadOneOf(message["role"], {"user", "assistant", "system"});
    const JsonField content = message["content"].Required();
    if (content.is_array() && !content.json().empty()) {
      content.ForEachItem([&](const JsonField& block) { ReadBlock(role, message, block); });
    } else {
      AppendLine(ReadContent(content), *Turn(role, message).mutable_content());
    }
  }

 private:
  v1::Message& Turn(std::string_view role, const JsonField& source) {
    return OpenTurn(role, source, chat_, names_);
  }

  void ReadBlock(const std::string& role, const JsonField& message, const JsonField& block) {
    const JsonField type = block["type"];
    std::string kind;
    if (role == "assistant") {
      kind = ReadOneOf(type, {"text", "thinking", "redacted_thinking", "tool_use"});
    } else {
      kind = role == "user" ? ReadOneOf(type, {"text", "tool_result"}) : ReadOneOf(type, {"text"});
    }
    if (kind == "tool_result") return ReadToolResult(block);
    v1::Message& turn = Turn(role, message);
    if (kind == "text") {
      AppendLine(ReadTextPart(block), *turn.mutable_content());
    } else if (kind == "thinking") {
      AppendLine(block["thinking"].Required().String().value_or(""), *turn.mutable_reasoning());
    } else if (kind == "tool_use") {
      AddToolCall(block["id"], block["name"], block["input"], turn);
    }
  }

  void ReadToolResult(const JsonField& block) {
    v1::Message& result = AddMessage("tool", block, chat_, names_);
    result.set_tool_call_id(block["tool_use_id"].Required().String().value_or(""));
    std::string text = ReadContent(block["content"]);
    // Templates have no flag for a failure, so the text must say so.
    if (block["is_error"].Bool() == true && !absl::StartsWithIgnoreCase(text, "error")) {
      text.insert(0, "Error: ");
    }
    result.set_content(std::move(text));
  }

  v1::Chat& chat_;
  FieldNames& names_;
};

// The text of a last turn that is the assistant's is the start of the answer.
bool EndsWithPrefill(const v1::Chat& chat) {
  if (chat.messages().empty()) return false;
  const v1::Message& last = *chat.messages().rbegin();
  return last.role() == "assistant" && last.tool_calls().empty() && !last.content().empty();
}

ToolOffer ReadMessagesTools(const JsonField& body) {
  ToolOffer offer;
  body["tools"].ForEachItem([&](const JsonField& tool) {
    if (const JsonField type = tool["type"]; type.String() != "custom") {
      type.Expected("custom or absent, since Tandem has no built-in tools");
    }
    offer.AddFlat(tool, "input_schema");
    tool["input_schema"].Required();
  });
  const JsonField choice = body["tool_choice"];
  if (!choice.present()) return offer;
  const std::string type = ReadOneOf(choice["type"], {"auto", "any", "tool", "none"});
  if (type == "tool") {
    offer.Require(choice["name"], choice["name"].String().value_or(""));
  } else {
    offer.SetMode(type == "any" ? "required" : type);
  }
  offer.set_single_call(choice["disable_parallel_tool_use"].Bool() == true);
  return offer;
}

Thinking ReadThinking(const JsonField& body) {
  Thinking thinking = {.effort = body["output_config"]["effort"].String().value_or("")};
  if (const JsonField field = body["thinking"]; field.present()) {
    const std::string type =
        ReadOneOf(field["type"], {"enabled", "adaptive", "between_tools", "disabled"});
    thinking.enabled = type != "disabled";
  }
  return thinking;
}

void ReadMessagesFields(const JsonField& body, CompletionRequest& request) {
  RefuseChoiceFields(body);
  body["prompt"].Unsupported("send messages");
  body["mcp_servers"].Unsupported("offer their tools in tools, and run them yourself",
                                  Json::array());
  FieldNames& names = request.field_names;
  v1::Chat& chat = *request.prompts.emplace_back().mutable_chat();
  if (std::string system = ReadSystem(body["system"]); !system.empty()) {
    AddMessage("system", body["system"], chat, names).set_content(std::move(system));
  }
  TurnReader reader(chat, names);
  body["messages"].Required().ForEachItem([&](const JsonField& message) { reader.Read(message); });
  chat.set_continue_final_message(EndsWithPrefill(chat));
  ReadTemplateSettings(body, ReadThinking(body), chat);
  ReadMessagesTools(body).MoveTo(chat, names);

  ReadStopStrings(body["stop_sequences"], *request.settings.mutable_stopping());
  if (!body["stop"].present()) names["stop_strings"] = "stop_sequences";
  ReadOutputFormat(body["output_config"]["format"], request.settings, names);
  ReadOutputFormat(body["output_format"], request.settings, names);  // Its older name.
}

}  // namespace

absl::StatusOr<CompletionRequest> ReadMessagesRequest(std::string_view body,
                                                      const RequestDefaults& defaults) {
  // speed changes no answer, but would be taken for a misspelling of seed.
  static constexpr std::string_view kOwnFields[] = {
      "output_config",  "output_format", "reasoning_effort", "speed",
      "stop_sequences", "system",        "thinking"};
  return ReadCompletionRequest(body, defaults, kOwnFields, ReadMessagesFields);
}

}  // namespace tandem
