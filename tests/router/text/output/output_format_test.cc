#include "router/text/output/output_format.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <nlohmann/json.hpp>

#include "absl/log/check.h"
#include "router/text/output/output_grammar.h"
#include "router/text/output/tools.h"

namespace tandem {
namespace {

using testing::HasSubstr;

std::unique_ptr<ChatTemplate> Template(const std::string& name) {
  const std::filesystem::path folder = TEMPLATES_FOLDER;
  auto chat_template = ChatTemplate::Load(folder, folder / (name + ".jinja"));
  CHECK_OK(chat_template);
  return *std::move(chat_template);
}

absl::Status Usable(const std::string& name) {
  const std::unique_ptr<ChatTemplate> chat_template = Template(name);
  const Json messages = Json::parse(R"([{"role": "user", "content": "Hi"}])");
  const Json tools = Json::parse(R"([{"type": "function", "function": {"name": "f"}}])");
  const ChatInput input{.messages = &messages, .tools = &tools};
  return CheckToolsAreUsable(*chat_template, DetectOutputFormat(*chat_template), input,
                             chat_template->Render(input)->text);
}

TEST(OutputFormat, IsDetected) {
  for (const auto& [name, calls, reasoning] : {std::tuple{"hermes", &HermesFormat(), false},
                                               {"llama3", &Llama3Format(), false},
                                               {"reasoning", &HermesFormat(), true},
                                               {"qwen_xml", &QwenXmlFormat(), true},
                                               {"glm", &GlmFormat(), true},
                                               {"kimi_k2", &KimiK2Format(), true},
                                               {"minimax_m2", &MiniMaxM2Format(), true},
                                               {"python_calls", &GeneralFormat(), false},
                                               {"no_tools", &GeneralFormat(), false}}) {
    const OutputFormat format = DetectOutputFormat(*Template(name));
    EXPECT_EQ(format.calls, calls) << name;
    EXPECT_EQ(format.reasoning, reasoning) << name;
  }
}

TEST(OutputFormat, RefusesToolsThatWouldBeIgnored) {
  EXPECT_EQ(Usable("hermes"), absl::OkStatus());
  EXPECT_EQ(Usable("llama3"), absl::OkStatus());
  EXPECT_THAT(Usable("no_tools").message(), HasSubstr("ignores tools"));
}

TEST(OutputFormat, FindsWhereTheOutputBegins) {
  const OutputFormat format{.reasoning = true};
  EXPECT_EQ(ReasoningAfterPrompt(format, "<think> assistant\n"), Reasoning::kPossible);
  EXPECT_EQ(ReasoningAfterPrompt(format, "assistant\n<think>\n"), Reasoning::kOpened);
  EXPECT_EQ(ReasoningAfterPrompt(format, "<think>\n\n</think>\n\n"), Reasoning::kNone);
  EXPECT_EQ(ReasoningAfterPrompt({}, "assistant\n<think>\n"), Reasoning::kNone);
  for (const auto& [content, expected] : {std::pair{"", Reasoning::kPossible},
                                          {"<think>\n", Reasoning::kOpened},
                                          {"<think>So", Reasoning::kContinued},
                                          {"<think>So</think>It", Reasoning::kNone},
                                          {"It", Reasoning::kNone}}) {
    EXPECT_EQ(ReasoningAfterPrefill(format, std::string("assistant\n") + content, content),
              expected)
        << content;
  }
}

TEST(Tools, AreRead) {
  const auto tools = ReadTools(Json::parse(R"([
      {"type": "function", "function": {"name": "a", "description": null}},
      {"type": "function", "function": {"name": "b", "strict": true,
                                        "parameters": {"properties": {"z": {}, "a": {}}}}}])"));
  ASSERT_EQ(tools.status(), absl::OkStatus());
  ASSERT_EQ(tools->size(), 2);
  EXPECT_FALSE((*tools)[0].strict);
  EXPECT_TRUE((*tools)[1].strict);
  EXPECT_EQ((*tools)[1].name, "b");
  EXPECT_EQ((*tools)[1].schema, R"({"properties":{"z":{},"a":{}},"type":"object"})");
}

TEST(Tools, AreRefusedWithThePlaceOfTheFault) {
  const auto error = [](const std::string& json) {
    return std::string(ReadTools(Json::parse(json)).status().message());
  };
  EXPECT_EQ(error("{}"), "tools_json is {}; it must be an array");
  EXPECT_THAT(error("[3]"), HasSubstr("tools_json[0] is 3"));
  EXPECT_THAT(error(R"([{"type": "search"}])"), HasSubstr(R"([0].type is "search")"));
  EXPECT_THAT(error(R"([{"type": "function"}])"), HasSubstr("[0].function is missing"));
  for (const auto& [function, message] :
       {std::pair{"{}", "name is missing"},
        {R"({"name": "a\"b"})", R"(name is "a\"b")"},
        {R"({"name": "a"})", R"(name is "a", as an earlier)"},
        {R"({"name": "b", "description": 1})", "description is 1"},
        {R"({"name": "b", "strict": 1})", "strict is 1"},
        {R"({"name": "b", "parameters": []})", "parameters is []"},
        {R"({"name": "b", "parameters": {"type": "string"}})", R"(parameters.type is "string")"}}) {
    const std::string first = R"([{"type": "function", "function": {"name": "a"}}, )";
    EXPECT_THAT(error(first + R"({"type": "function", "function": )" + function + "}]"),
                HasSubstr(std::string("tools_json[1].function.") + message));
  }
}

TEST(OutputGrammar, IsAddedOnlyWhereItIsNeeded) {
  const GrammarSpec digits{.kind = GrammarSpec::Kind::kRegex, .text = "[0-9]+"};
  EXPECT_EQ(*OutputGrammar({}, digits), digits);
  OutputPlan plan{.reasoning = Reasoning::kPossible,
                  .calls = &HermesFormat(),
                  .tools = {{.name = "f", .schema = "{}"}}};
  EXPECT_EQ(*OutputGrammar(plan, std::nullopt), std::nullopt);
  plan.call_required = true;
  EXPECT_NE(*OutputGrammar(plan, std::nullopt), std::nullopt);
  EXPECT_THAT(OutputGrammar(plan, digits).status().message(),
              HasSubstr("constraint conflicts with tool_choice"));
}

}  // namespace
}  // namespace tandem
