#include "router/text/output/message_rules.h"

#include <algorithm>
#include <initializer_list>
#include <iterator>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

using Messages = Json::array_t;

// Renders sample conversations, in which each text that must be shown is a word of its own.
class TemplateProbe {
 public:
  TemplateProbe(const ChatTemplate& chat_template, const Json* tools)
      : template_(chat_template), tools_(tools) {}

  // Whether a conversation of these roles is shown with all of its system messages.
  bool ShowsSystem(std::initializer_list<const char*> roles) const {
    Json messages = Json::array();
    std::vector<std::string> words;
    for (const char* role : roles) {
      const std::string word = Word(messages.size());
      messages.push_back({{"role", role}, {"content", word}});
      if (IsSystemMessage(messages.back())) words.push_back(word);
    }
    return Shows(messages, words);
  }

  // Whether a turn of `count` calls is shown with all of them, and with a system message before.
  bool ShowsCalls(int count, bool with_system = false) const {
    Json messages = Json::array(
        {{{"role", "user"}, {"content", "Question"}}, {{"role", "assistant"}, {"content", ""}}});
    std::vector<std::string> words;
    for (int i = 0; i < count; ++i) {
      words.push_back(Word(i));
      const std::string id = absl::StrCat("probe000", i);
      const Json call = {{"name", "tandem_probe"}, {"arguments", {{"word", words.back()}}}};
      messages[1]["tool_calls"].push_back({{"id", id}, {"type", "function"}, {"function", call}});
      messages.push_back({{"role", "tool"}, {"content", "Result"}, {"tool_call_id", id}});
    }
    if (with_system) {
      words.push_back(Word(count));
      messages.insert(messages.begin(), Json{{"role", "system"}, {"content", words.back()}});
    }
    return Shows(messages, words);
  }

 private:
  static std::string Word(size_t number) { return absl::StrCat("tandem_word_", number); }

  bool Shows(const Json& messages, const std::vector<std::string>& words) const {
    const absl::StatusOr<MarkedText> prompt =
        template_.Render({.messages = &messages, .tools = tools_});
    return prompt.ok() && std::ranges::all_of(words, [&](const std::string& word) {
             return absl::StrContains(prompt->text, word);
           });
  }

  const ChatTemplate& template_;
  const Json* tools_;
};

void JoinLeadingSystemMessages(Messages& messages) {
  const auto rest = std::ranges::find_if_not(messages, IsSystemMessage);
  if (rest == messages.begin()) return;
  for (auto later = messages.begin() + 1; later != rest; ++later) {
    AppendParagraph(later->value("content", ""), messages.front());
  }
  messages.erase(messages.begin() + 1, rest);
}

// Gives the user the system messages that `rules` do not allow. Each joins the user's messages
// beside it, and waits for any results that follow it, which must stay next to their calls.
Messages WithSystemTextAsUsers(const MessageRules& rules, Messages messages) {
  Messages fitted;
  Json waiting;  // A user's message of the system text that has no place yet, or null.
  const auto place_waiting = [&] {
    if (!fitted.empty() && fitted.back()["role"] == "user") {
      AppendParagraph(waiting.value("content", ""), fitted.back());
    } else {
      fitted.push_back(std::move(waiting));
    }
    waiting = nullptr;
  };
  bool at_start = true;
  for (Json& message : messages) {
    at_start = at_start && IsSystemMessage(message);
    const bool moves = IsSystemMessage(message) && !(at_start ? rules.system : rules.late_system);
    if (moves || (!waiting.is_null() && message["role"] == "user")) {
      if (waiting.is_null()) waiting = {{"role", "user"}, {"content", ""}};
      AppendParagraph(message.value("content", ""), waiting);
      if (!moves) place_waiting();
      continue;
    }
    if (!waiting.is_null() && message["role"] != "tool") place_waiting();
    fitted.push_back(std::move(message));
  }
  if (!waiting.is_null()) place_waiting();
  return fitted;
}

// Appends a turn for each call of `turn`, and after each the `results` that answer it. A result
// whose id is unknown is taken to answer the call at the same position, or else the last.
void AppendCallsOneByOne(Json turn, Messages results, Messages& fitted) {
  Json calls = std::move(turn["tool_calls"]);
  absl::flat_hash_map<std::string, size_t> places;
  for (size_t i = 0; i < calls.size(); ++i) {
    if (calls[i].contains("id")) places.try_emplace(calls[i].value("id", ""), i);
  }
  if (places.size() < calls.size()) places.clear();  // Missing or repeated ids tell nothing.
  std::vector<Messages> answers(calls.size());
  for (size_t i = 0; i < results.size(); ++i) {
    const auto known = places.find(results[i].value("tool_call_id", ""));
    const size_t place = known != places.end() ? known->second : std::min(i, calls.size() - 1);
    answers[place].push_back(std::move(results[i]));
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    turn["tool_calls"] = Json::array({std::move(calls[i])});
    // The first turn keeps the text and the reasoning.
    fitted.push_back(std::exchange(turn, {{"role", "assistant"}, {"content", ""}}));
    std::ranges::move(answers[i], std::back_inserter(fitted));
  }
}

Messages WithOneCallPerTurn(Messages messages) {
  Messages fitted;
  for (size_t next = 0; next < messages.size();) {
    Json& turn = messages[next++];
    if (!turn.contains("tool_calls") || turn["tool_calls"].size() < 2) {
      fitted.push_back(std::move(turn));
      continue;
    }
    Messages results;
    while (next < messages.size() && messages[next]["role"] == "tool") {
      results.push_back(std::move(messages[next++]));
    }
    AppendCallsOneByOne(std::move(turn), std::move(results), fitted);
  }
  return fitted;
}

}  // namespace

MessageRules ProbeMessageRules(const ChatTemplate& chat_template, const Json* tools,
                               bool developer_role) {
  const TemplateProbe probe(chat_template, tools);
  MessageRules rules;
  // Nothing can be learnt from a template that refuses the plainest chat.
  if (!probe.ShowsSystem({"user"})) return rules;
  rules.system = probe.ShowsSystem({"system", "user"});
  for (const char* role : {"system", developer_role ? "developer" : "system"}) {
    rules.several_system &= probe.ShowsSystem({"system", role, "user"});
    rules.late_system &= probe.ShowsSystem({"system", "user", "assistant", role, "user"}) &&
                         probe.ShowsSystem({"user", role});
  }
  if (!probe.ShowsCalls(1)) return rules;
  rules.several_calls = probe.ShowsCalls(2);
  // Mistral Nemo's template drops the system message unless the last message is a user's.
  if (tools) rules.system &= probe.ShowsCalls(1, /*with_system=*/true);
  return rules;
}

void FitMessages(const MessageRules& rules, Json& messages) {
  auto& list = messages.get_ref<Messages&>();
  if (!rules.several_system) JoinLeadingSystemMessages(list);
  if (!rules.system || !rules.late_system) list = WithSystemTextAsUsers(rules, std::move(list));
  if (!rules.several_calls) list = WithOneCallPerTurn(std::move(list));
}

bool IsSystemMessage(const Json& message) {
  return message["role"] == "system" || message["role"] == "developer";
}

void AppendParagraph(std::string_view text, Json& message) {
  auto& content = message["content"].get_ref<std::string&>();
  if (!content.empty() && !text.empty()) content += "\n\n";
  content += text;
}

}  // namespace tandem
