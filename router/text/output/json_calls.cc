// The formats whose call is one JSON object with the function's name and its arguments.

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "router/text/output/history.h"
#include "router/text/output/json_parser.h"
#include "router/text/output/output_grammar.h"
#include "router/text/output/tool_format.h"

namespace tandem {
namespace {

constexpr JsonCallSyntax kHermes{.open = "<tool_call>", .close = "</tool_call>"};
constexpr JsonCallSyntax kLlama3{.open = "<|python_tag|>", .bare = true};
constexpr JsonCallSyntax kGeneral{.open = "<tool_call>", .close = "</tool_call>", .lists = true};
constexpr JsonCallSyntax kMistralList{.open = "[TOOL_CALLS]", .lists = true, .ids = true};

// One tag for each tool, spelled as the family's templates spell a call.
Json CallTags(std::span<const Tool> tools, std::string_view before, std::string_view arguments_key,
              std::string_view after) {
  Json tags = Json::array();
  for (const Tool& tool : tools) {
    tags.push_back({{"type", "tag"},
                    {"begin", absl::StrCat(before, "{\"name\": \"", tool.name, "\", \"",
                                           arguments_key, "\": ")},
                    {"content", ArgumentsFormat(tool)},
                    {"end", absl::StrCat("}", after)}});
  }
  return tags;
}

// The inside of a JSON array of calls.
Json CallsInList(const Json& tags, bool single_call) {
  return {{"type", "tags_with_separator"},
          {"tags", tags},
          {"separator", ", "},
          {"at_least_one", true},
          {"stop_after_first", single_call}};
}

// Any text in which `open` always begins a `list`.
Json TextWithLists(std::string_view open, const Json& list) {
  return {
      {"type", "triggered_tags"}, {"triggers", Json::array({open})}, {"tags", Json::array({list})}};
}

class Hermes : public ToolFormat {
 public:
  std::string_view name() const override { return "Qwen/Hermes"; }

  std::vector<std::string_view> markers() const override { return {kHermes.open, kHermes.close}; }

  std::unique_ptr<CallParser> NewParser(std::span<const Tool> tools,
                                        bool single_call) const override {
    return NewJsonCallParser(kHermes, tools, single_call);
  }

  Json CallsGrammar(std::span<const Tool> tools, bool single_call) const override {
    return {{"type", "tags_with_separator"},
            {"tags", Tags(tools)},
            {"separator", "\n"},
            {"at_least_one", true},
            {"stop_after_first", single_call}};
  }

  Json AnswerGrammar(std::span<const Tool> tools) const override {
    return {{"type", "triggered_tags"},
            {"triggers", Json::array({kHermes.open})},
            {"tags", Tags(tools)}};
  }

 private:
  static Json Tags(std::span<const Tool> tools) {
    return CallTags(tools, absl::StrCat(kHermes.open, "\n"), "arguments",
                    absl::StrCat("\n", kHermes.close));
  }
};

class SmolLm3 : public Hermes {
 public:
  std::string_view name() const override { return "SmolLM3"; }
  bool answers_in_reasoning() const override { return true; }

  void PrepareHistory(Json& messages) const override {
    SortResults(messages);
    WriteCallsIntoText(messages);
  }
};

class MistralList : public ToolFormat {
 public:
  std::string_view name() const override { return "Mistral list"; }

  std::vector<std::string_view> markers() const override { return {kMistralList.open}; }

  std::unique_ptr<CallParser> NewParser(std::span<const Tool> tools,
                                        bool single_call) const override {
    return NewJsonCallParser(kMistralList, tools, single_call);
  }

  // A model with a SentencePiece vocabulary writes a space before the list.
  Json CallsGrammar(std::span<const Tool> tools, bool single_call) const override {
    Json tags = CallTags(tools, "", "arguments", "");
    for (Json& tag : tags) {
      tag["content"] =
          SequenceFormat(tag["content"], RegexFormat(R"((, "id": "[a-zA-Z0-9]{9}")?)"));
    }
    const Json list = SequenceFormat(RegexFormat(R"( ?\[)"), CallsInList(tags, single_call));
    return TagFormat(kMistralList.open, list, "]");
  }

  Json AnswerGrammar(std::span<const Tool> tools) const override {
    return TextWithLists(kMistralList.open, CallsGrammar(tools, /*single_call=*/false));
  }

  void PrepareHistory(Json& messages) const override { UseMistralIds(messages); }

  std::string CallId(uint64_t bits) const override { return MistralId(bits); }
};

class Llama3 : public ToolFormat {
 public:
  std::string_view name() const override { return "Llama 3"; }

  std::vector<std::string_view> markers() const override { return {kLlama3.open}; }

  std::unique_ptr<CallParser> NewParser(std::span<const Tool> tools,
                                        bool single_call) const override {
    return NewJsonCallParser(kLlama3, tools, single_call);
  }

  // Always one call, as in Llama's templates.
  Json CallsGrammar(std::span<const Tool> tools, bool /*single_call*/) const override {
    return {{"type", "or"}, {"elements", CallTags(tools, "", "parameters", "")}};
  }

  Json AnswerGrammar(std::span<const Tool> tools) const override {
    const Json first_character = {{"type", "regex"}, {"pattern", R"([^{< \t\n\r\f\v])"}};
    const Json rest = {{"type", "any_text"}, {"excludes", Json::array({kLlama3.open})}};
    return EitherFormat(CallsGrammar(tools, /*single_call=*/true),
                        SequenceFormat(first_character, rest));
  }
};

class General : public ToolFormat {
 public:
  std::string_view name() const override { return "general"; }

  std::vector<std::string_view> markers() const override { return {kGeneral.open, kGeneral.close}; }

  std::unique_ptr<CallParser> NewParser(std::span<const Tool> tools,
                                        bool single_call) const override {
    return NewJsonCallParser(kGeneral, tools, single_call);
  }

  Json CallsGrammar(std::span<const Tool> tools, bool single_call) const override {
    const Json calls = CallsInList(CallTags(tools, "", "arguments", ""), single_call);
    return TagFormat(absl::StrCat(kGeneral.open, "["), calls, absl::StrCat("]", kGeneral.close));
  }

  Json AnswerGrammar(std::span<const Tool> tools) const override {
    return TextWithLists(kGeneral.open, CallsGrammar(tools, /*single_call=*/false));
  }
};

}  // namespace

const ToolFormat& GeneralFormat() {
  static const General format;
  return format;
}

const ToolFormat& HermesFormat() {
  static const Hermes format;
  return format;
}

const ToolFormat& SmolLm3Format() {
  static const SmolLm3 format;
  return format;
}

const ToolFormat& MistralListFormat() {
  static const MistralList format;
  return format;
}

const ToolFormat& Llama3Format() {
  static const Llama3 format;
  return format;
}

}  // namespace tandem
