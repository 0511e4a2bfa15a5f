// The formats that a CallSyntax describes.

#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "router/text/output/call_syntax.h"

namespace tandem {
namespace {

using History = CallSyntax::History;
using Typing = ParameterSyntax::Typing;

// Sorts each run of results by the calls that they answer, if all of those are known.
void SortResults(Json::array_t& messages) {
  // From the id of each of the latest turn's calls to its position.
  absl::flat_hash_map<std::string, int> places;
  const auto id = [](const Json& result) { return result.value("tool_call_id", ""); };
  const auto is_result = [](const Json& message) { return message["role"] == "tool"; };
  for (auto message = messages.begin(); message != messages.end();) {
    if (message->contains("tool_calls")) {
      places.clear();
      for (const Json& call : (*message)["tool_calls"]) {
        if (call.contains("id")) places.try_emplace(call.value("id", ""), places.size());
      }
    }
    const auto end = std::find_if_not(message, messages.end(), is_result);
    if (std::all_of(message, end,
                    [&](const Json& result) { return places.contains(id(result)); })) {
      std::stable_sort(message, end, [&](const Json& a, const Json& b) {
        return places.at(id(a)) < places.at(id(b));
      });
    }
    message = std::max(end, message + 1);
  }
}

// A result whose id is unknown is taken to answer the call at the same position.
void NumberIds(std::string_view prefix, Json& messages) {
  absl::flat_hash_map<std::string, std::string> by_old_id;
  std::vector<std::string> by_place;
  size_t calls = 0;
  size_t results = 0;
  for (Json& message : messages) {
    if (message.contains("tool_calls")) {
      by_place.clear();
      results = 0;
      for (Json& call : message["tool_calls"]) {
        by_place.push_back(absl::StrCat(prefix, call["function"].value("name", ""), ":", calls++));
        if (call.contains("id")) by_old_id[call.value("id", "")] = by_place.back();
        call["id"] = by_place.back();
      }
    } else if (message["role"] == "tool") {
      const auto known = by_old_id.find(message.value("tool_call_id", ""));
      if (known != by_old_id.end()) {
        message["tool_call_id"] = known->second;
      } else if (results < by_place.size()) {
        message["tool_call_id"] = by_place[results];
      }
      ++results;
    }
  }
}

class TaggedFormat : public ToolFormat {
 public:
  explicit TaggedFormat(CallSyntax syntax) : syntax_(std::move(syntax)) {}

  std::string_view name() const override { return syntax_.name; }
  std::vector<std::string_view> markers() const override { return syntax_.markers; }

  std::unique_ptr<CallParser> NewParser(std::span<const Tool> tools,
                                        bool single_call) const override {
    return NewTaggedCallParser(syntax_, tools, single_call);
  }

  Json CallsGrammar(std::span<const Tool> tools, bool single_call) const override {
    return TaggedCallsGrammar(syntax_, tools, single_call);
  }

  Json AnswerGrammar(std::span<const Tool> tools) const override {
    return TaggedAnswerGrammar(syntax_, tools);
  }

  void PrepareHistory(Json& messages) const override {
    if (syntax_.history == History::kResultsInOrder)
      SortResults(messages.get_ref<Json::array_t&>());
    if (syntax_.history == History::kNumberedIds) NumberIds(syntax_.name_prefix, messages);
  }

 private:
  const CallSyntax syntax_;
};

CallSyntax DeepSeekJson(std::string_view name, std::string_view head, std::string_view tail,
                        std::string_view separator) {
  return {.name = name,
          .markers = {"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>", "<｜tool▁call▁begin｜>",
                      "<｜tool▁call▁end｜>", "<｜tool▁sep｜>"},
          .section_open = "<｜tool▁calls▁begin｜>~",
          .head = head,
          .tail = tail,
          .separator = separator,
          .section_close = "<｜tool▁calls▁end｜>",
          .history = History::kResultsInOrder};
}

CallSyntax Dsml(std::string_view name, std::string_view open, std::string_view close) {
  return {.name = name,
          .markers = {"｜DSML｜"},
          .lead = "\n\n",
          .section_open = open,
          .head = "<｜DSML｜invoke name=\"{name}\">\n",
          .parameters = {{.open = R"(<｜DSML｜parameter name="{key}" string="{type}">)",
                          .close = "</｜DSML｜parameter>",
                          .after = "\n",
                          .none = "\n",
                          .end = "</｜DSML｜invoke>",
                          .typing = Typing::kStringFlag}},
          .separator = "\n",
          .section_close = close,
          .history = History::kResultsInOrder};
}

}  // namespace

const ToolFormat& QwenXmlFormat() {
  static const TaggedFormat format({.name = "Qwen XML",
                                    .markers = {"<tool_call>", "</tool_call>"},
                                    .head = "<tool_call>\n<function={name}>\n",
                                    .short_head = "<function={name}>\n",
                                    .parameters = {{.open = "<parameter={key}>",
                                                    .padding = "\n",
                                                    .close = "</parameter>",
                                                    .after = "\n",
                                                    .end = "</function>",
                                                    .typing = Typing::kSchemaOrPython}},
                                    .tail = "\n</tool_call>",
                                    .separator = "\n"});
  return format;
}

const ToolFormat& GlmFormat() {
  static const TaggedFormat format({.name = "GLM",
                                    .markers = {"<tool_call>", "</tool_call>", "<arg_key>",
                                                "</arg_key>", "<arg_value>", "</arg_value>"},
                                    .head = "<tool_call>~{name}",
                                    .parameters = {{.open = "<arg_key>{key}</arg_key>~<arg_value>",
                                                    .close = "</arg_value>",
                                                    .end = "</tool_call>"}}});
  return format;
}

const ToolFormat& DeepSeekV3Format() {
  static const TaggedFormat format(
      DeepSeekJson("DeepSeek V3", "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
                   "\n```~<｜tool▁call▁end｜>", "\n"));
  return format;
}

const ToolFormat& DeepSeekV31Format() {
  static const TaggedFormat format(DeepSeekJson(
      "DeepSeek V3.1", "<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>", "~<｜tool▁call▁end｜>", ""));
  return format;
}

const ToolFormat& DeepSeekV32Format() {
  static const TaggedFormat format(
      Dsml("DeepSeek V3.2", "<｜DSML｜function_calls>\n", "\n</｜DSML｜function_calls>"));
  return format;
}

const ToolFormat& DeepSeekV4Format() {
  static const TaggedFormat format(
      Dsml("DeepSeek V4", "<｜DSML｜tool_calls>\n", "\n</｜DSML｜tool_calls>"));
  return format;
}

const ToolFormat& KimiK2Format() {
  static const TaggedFormat format(
      {.name = "Kimi K2",
       .markers = {"<|tool_calls_section_begin|>", "<|tool_calls_section_end|>",
                   "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"},
       .section_open = "<|tool_calls_section_begin|>~",
       .head = "<|tool_call_begin|>~{name}:{index}~<|tool_call_argument_begin|>",
       .name_prefix = "functions.",
       .tail = "~<|tool_call_end|>",
       .section_close = "<|tool_calls_section_end|>",
       .history = History::kNumberedIds});
  return format;
}

const ToolFormat& KimiK3Format() {
  static const TaggedFormat format(
      {.name = "Kimi K3",
       .markers = {"<|open|>", "<|close|>", "<|sep|>"},
       .section_open = "<|open|>tools<|sep|>~",
       .head = R"(<|open|>call tool="{name}" index="{index}"<|sep|>)",
       .parameters = {{.open = R"(<|open|>argument key="{key}" type="{type}"<|sep|>)",
                       .close = "<|close|>argument<|sep|>",
                       .end = "<|close|>call<|sep|>",
                       .typing = Typing::kTypeName,
                       .escaped_keys = true}},
       .section_close = "<|close|>tools<|sep|>",
       .history = History::kResultsInOrder});
  return format;
}

}  // namespace tandem
