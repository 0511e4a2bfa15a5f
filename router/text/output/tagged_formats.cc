// The formats that a CallSyntax describes.

#include <nlohmann/json.hpp>
#include <utility>

#include "router/text/output/call_syntax.h"
#include "router/text/output/history.h"

namespace tandem {
namespace {

using History = CallSyntax::History;
using Typing = ParameterSyntax::Typing;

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
    if (syntax_.history == History::kAsGiven) return;
    if (syntax_.history == History::kNumberedIds) return NumberIds(syntax_.name_prefix, messages);
    SortResults(messages);
    if (syntax_.history == History::kTextApart) SetTextApartFromCalls(messages);
  }

 private:
  const CallSyntax syntax_;
};

// Mistral's tokenizers from version 11 on. Only version 11 shows a call's id.
class MistralTags : public TaggedFormat {
 public:
  MistralTags()
      : TaggedFormat({.name = "Mistral",
                      .markers = {"[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"},
                      .head = "[TOOL_CALLS]~{name}[ARGS]",
                      .id_open = "[CALL_ID]"}) {}

  void PrepareHistory(Json& messages) const override {
    SortResults(messages);
    UseMistralIds(messages);
  }

  std::string CallId(uint64_t bits) const override { return MistralId(bits); }
};

// The head is the one that a ChannelSplitter gives every call.
class HarmonyTags : public TaggedFormat {
 public:
  HarmonyTags()
      : TaggedFormat(
            {.name = "Harmony",
             .head = "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"}) {}

  void PrepareHistory(Json& messages) const override { UseThinkingField(messages); }

  // The template fails on a function with no description, and on a choice whose default is no
  // string.
  void PrepareTools(Json& tools) const override {
    for (Json& tool : tools) {
      Json& function = tool["function"];
      if (function["description"].is_null()) function["description"] = "";
      const auto parameters = function.find("parameters");
      if (parameters == function.end() || !parameters->contains("properties")) continue;
      for (Json& property : (*parameters)["properties"]) {
        const bool is_choice = property.contains("enum") || property.contains("oneOf");
        if (is_choice && property.contains("default") && !property["default"].is_string()) {
          property["default"] = property["default"].dump();
        }
      }
    }
  }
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

const ToolFormat& Glm45Format() {
  static const TaggedFormat format({.name = "GLM-4.5",
                                    .markers = GlmFormat().markers(),
                                    .lead = "\n",
                                    .head = "<tool_call>~{name}\n",
                                    .parameters = {{.open = "<arg_key>{key}</arg_key>\n<arg_value>",
                                                    .close = "</arg_value>",
                                                    .after = "\n",
                                                    .end = "</tool_call>"}},
                                    .separator = "\n",
                                    .history = History::kResultsInOrder});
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

const ToolFormat& MiniMaxM2Format() {
  static const TaggedFormat format({.name = "MiniMax M2",
                                    .markers = {"<minimax:tool_call>", "</minimax:tool_call>"},
                                    .lead = "\n",
                                    .section_open = "<minimax:tool_call>\n",
                                    .head = "<invoke name=\"{name}\">\n",
                                    .parameters = {{.open = R"(<parameter name="{key}">)",
                                                    .close = "</parameter>",
                                                    .after = "\n",
                                                    .end = "</invoke>"}},
                                    .separator = "\n",
                                    .section_close = "\n</minimax:tool_call>",
                                    .history = History::kResultsInOrder});
  return format;
}

const ToolFormat& MistralFormat() {
  static const MistralTags format;
  return format;
}

const ToolFormat& Gemma4Format() {
  static const TaggedFormat format({.name = "Gemma 4",
                                    .markers = {"<|tool_call>", "<tool_call|>", R"(<|"|>)"},
                                    .head = "<|tool_call>~call:{name}",
                                    .gemma_notation = true,
                                    .tail = "~<tool_call|>",
                                    .history = History::kTextApart});
  return format;
}

const ToolFormat& HarmonyFormat() {
  static const HarmonyTags format;
  return format;
}

}  // namespace tandem
