#include "router/text/output/general_tools.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/substitute.h"
#include "router/text/json_nesting.h"
#include "router/text/output/message_rules.h"

namespace tandem {
namespace {

// The tags, and the list of calls, are those on which SmolLM2 was trained.
constexpr std::string_view kIntroduction =
    "You have access to the following tools:\n"
    "<tools>$0</tools>\n"
    "\n"
    "If a tool fits the request, call it by replying in this format, with no other text:\n"
    R"(<tool_call>[{"name": "function_name", "arguments": {"argument_name": "value"}}]</tool_call>)"
    "\n"
    "If none of the tools fits, do not call any: answer the user yourself, in plain text.";
constexpr std::string_view kCalls = "<tool_call>$0</tool_call>";

// A small model that has just read a tag in angle brackets tends to begin its reply with one, and
// so with another call. Hence the square brackets.
constexpr std::string_view kResult = "The function $0 returned:\n[RESULT]\n$1\n[/RESULT]";

// One of these follows the results that end a conversation. Without it, a model that was trained on
// calls but not on their results mostly repeats its call.
constexpr std::string_view kAskForText = "Now write your answer to me in plain words.";
constexpr std::string_view kAllowAnotherCall =
    " Do not repeat the call; make another only if you must.";
constexpr std::string_view kAskForJson =
    "Now write your answer to me as a JSON object, starting with {. Do not repeat the call.";
constexpr std::string_view kAskForCall =
    "Now pass this result to the function that comes next. Do not repeat the call.";

// These markers are ordinary text to most tokenizers, so only their spelling can set them apart.
// Where the request's own text has one, its first character is replaced by `angle` or `square`.
std::string EscapeMarkers(std::string_view text, std::string_view angle, std::string_view square) {
  return absl::StrReplaceAll(text, {{"<tool_call", absl::StrCat(angle, "tool_call")},
                                    {"</tool_call", absl::StrCat(angle, "/tool_call")},
                                    {"<tools>", absl::StrCat(angle, "tools>")},
                                    {"</tools>", absl::StrCat(angle, "/tools>")},
                                    {"[RESULT]", absl::StrCat(square, "RESULT]")},
                                    {"[/RESULT]", absl::StrCat(square, "/RESULT]")}});
}

std::string EscapeText(std::string_view text) { return EscapeMarkers(text, "&lt;", "&#91;"); }

// A marker can only stand inside a string, where its escape leaves the value as it is.
std::string EscapedJson(const Json& value) {
  const std::string compact =
      value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  return EscapeMarkers(WithPythonSpacing(compact), "\\u003c", "\\u005b");
}

// Gives each schema its type first. pydantic sorts the keys, and a small model that is shown
// {"properties": ...} often wraps its arguments in that key too.
Json WithTypesFirst(Json tools) {
  for (Json& tool : tools) {
    const auto schema = tool["function"].find("parameters");
    if (schema == tool["function"].end() || !schema->is_object()) continue;
    Json::object_t& members = schema->get_ref<Json::object_t&>();
    Json::object_t ordered;
    ordered.reserve(members.size() + 1);
    ordered.emplace_back("type", "object");
    for (auto& [key, value] : members) {
      if (key != "type") ordered.emplace_back(key, std::move(value));
    }
    members = std::move(ordered);
  }
  return tools;
}

std::string Reminder(ExpectedReply expected, bool has_tools) {
  if (expected == ExpectedReply::kCall) return std::string(kAskForCall);
  if (expected == ExpectedReply::kJson) return std::string(kAskForJson);
  return absl::StrCat(kAskForText, has_tools ? kAllowAnotherCall : "");
}

// Rewrites a conversation, one message at a time.
class PlainConversation {
 public:
  void Add(Json message) {
    for (const char* field : {"content", "reasoning_content"}) {
      if (message.contains(field)) message[field] = EscapeText(message.value(field, ""));
    }
    if (message.contains("tool_calls")) WriteCalls(message);
    const bool is_result = message["role"] == "tool";
    if (is_result) message = {{"role", "user"}, {"content", ResultText(message)}};

    // Results share a turn with the user's messages beside them: some templates need the roles to
    // alternate.
    const bool shares_turn = (is_result || ends_with_result_) && message["role"] == "user" &&
                             !messages_.empty() && messages_.back()["role"] == "user";
    if (shares_turn) {
      AppendParagraph(message.value("content", ""), messages_.back());
    } else {
      messages_.push_back(std::move(message));
    }
    ends_with_result_ = is_result;
  }

  Json Finish(const Json* tools, ExpectedReply expected) && {
    if (ends_with_result_) AppendParagraph(Reminder(expected, tools != nullptr), messages_.back());
    if (!tools) return std::move(messages_);
    auto rest = std::find_if_not(messages_.begin(), messages_.end(), IsSystemMessage);
    if (rest == messages_.begin()) {
      rest = messages_.insert(rest, Json{{"role", "system"}, {"content", ""}}) + 1;
    }
    AppendParagraph(absl::Substitute(kIntroduction, EscapedJson(WithTypesFirst(*tools))),
                    *(rest - 1));
    return std::move(messages_);
  }

 private:
  void WriteCalls(Json& message) {
    Json calls = Json::array();
    latest_names_.clear();
    results_ = 0;
    for (Json& call : message["tool_calls"]) {
      latest_names_.push_back(call["function"].value("name", ""));
      if (call.contains("id")) names_by_id_[call.value("id", "")] = latest_names_.back();
      calls.push_back(std::move(call["function"]));
    }
    message.erase("tool_calls");
    AppendParagraph(absl::Substitute(kCalls, EscapedJson(calls)), message);
  }

  // A result that has neither a known id nor a name answers the call at the same position.
  std::string ResultText(const Json& result) {
    std::string name =
        results_ < latest_names_.size() ? latest_names_[results_] : "that was called";
    ++results_;
    const auto known = names_by_id_.find(result.value("tool_call_id", ""));
    name = known != names_by_id_.end() ? known->second : result.value("name", name);
    return absl::Substitute(kResult, EscapeText(name), result.value("content", ""));
  }

  Json messages_ = Json::array();
  bool ends_with_result_ = false;
  absl::flat_hash_map<std::string, std::string> names_by_id_;
  std::vector<std::string> latest_names_;  // Of the calls in the latest turn that had any.
  size_t results_ = 0;                     // How many results have followed that turn.
};

}  // namespace

void WriteToolsAsText(const Json* tools, ExpectedReply expected, Json& messages) {
  const auto involves_tools = [](const Json& message) {
    return message.contains("tool_calls") || message["role"] == "tool";
  };
  if (!tools && std::none_of(messages.begin(), messages.end(), involves_tools)) return;
  PlainConversation conversation;
  for (Json& message : messages) conversation.Add(std::move(message));
  messages = std::move(conversation).Finish(tools, expected);
}

std::string GeneralToolsWording() {
  return absl::StrCat(kIntroduction, kCalls, kResult, kAskForText, kAllowAnotherCall, kAskForJson,
                      kAskForCall);
}

}  // namespace tandem
