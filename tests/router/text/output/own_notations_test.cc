// The formats of Gemma 4, gpt-oss and Mistral, which families.h cannot spell.

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_replace.h"
#include "tests/router/text/output/compiled_grammar.h"
#include "tests/router/text/output/reply.h"

namespace tandem {
namespace {

OutputPlan PlanOf(const ToolFormat& format, const Framing& framing,
                  const std::string& schema = "{}") {
  return {.reasoning = Reasoning::kPossible,
          .calls = &format,
          .tools = {{"f", schema, /*strict=*/true}},
          .framing = &framing};
}

// Q stands for the mark around a string.
std::string GemmaCall(std::string_view arguments) {
  return absl::StrCat("<|tool_call>call:f", absl::StrReplaceAll(arguments, {{"Q", R"(<|"|>)"}}),
                      "<tool_call|>");
}

TEST(Gemma4Calls, BecomeJson) {
  const OutputPlan plan = PlanOf(Gemma4Format(), kGemma4Framing);
  for (const auto& [written, json] :
       {std::pair{"{}", "{}"},
        {"{a:Q7Q,b:-1.5,c:true,d:null}", R"({"a": "7", "b": -1.5, "c": true, "d": null})"},
        {"{a:Q\"\\\n<|,:}]<tool_call|>한Q}", R"({"a": "\"\\\n<|,:}]<tool_call|>한"})"},
        {"{a:[{b:[]},QQ,[1,2]],my key:{}}", R"({"a": [{"b": []}, "", [1, 2]], "my key": {}})"},
        {"{ Qa:bQ: None, \"c\": \"\\\"}\", d: a word }",
         R"({"a:b": null, "c": "\"}", "d": "a word"})"}}) {
    EXPECT_EQ(Parse(plan, GemmaCall(written)), Called({{"f", json}}));
  }
  Reply both = Called({{"f", "{}"}, {"f", R"({"a": 1})"}}, "Wait.");
  both.reasoning = "Hm.";
  EXPECT_EQ(
      Parse(plan, "<|channel>thought\nHm.\n<channel|>Wait." + GemmaCall("{}") + GemmaCall("{a:1}")),
      both);
}

TEST(Gemma4Calls, ThatGoWrongAreNotWhole) {
  const OutputPlan plan = PlanOf(Gemma4Format(), kGemma4Framing);
  for (const char* written : {"{a:1", "{a}", "{a:}", "{a:[1}}", "{a:Qb}", "{a:Qb QcQ}"}) {
    const Reply reply = Parse(plan, GemmaCall(written));
    EXPECT_EQ(reply.calls.size(), 1) << written;
    EXPECT_FALSE(reply.whole) << written;
  }
  const std::string other = "<|tool_call>call:g{}<tool_call|>";
  EXPECT_EQ(Parse(plan, other), Reply{.text = other});
}

constexpr char kNestedSchema[] = R"({"type": "object", "required": ["s"], "properties": {
    "s": {"type": "string"},
    "Unit": {"enum": ["a\"b", null, {"k:": ["v"]}]},
    "code": {"type": "string", "pattern": "^[A-Z]+$", "maxLength": 2},
    "free": {"type": "object"},
    "list": {"type": "array", "maxItems": 2, "items": {"type": "integer", "maximum": 9}}}})";

TEST(Gemma4Grammar, AllowsTheCallsThatFitAndNoOthers) {
  OutputPlan plan = PlanOf(Gemma4Format(), kGemma4Framing, kNestedSchema);
  for (const bool required : {true, false}) {
    plan.call_required = required;
    const auto grammar = Compile(plan).value();
    for (const char* fits : {"{s:QQ}", "{code:QABQ,list:[1,9],s:Q\"\n<|Q,Unit:Qa\"bQ}",
                             "{free:{a b:[Q1Q,{c:null}],d:-2.5},s:QQ,Unit:{Qk:Q:[QvQ]}}"}) {
      EXPECT_TRUE(Matches(*grammar, GemmaCall(fits))) << fits;
    }
    for (const char* breaks : {"{}", "{s:7}", "{s:QaQbQ}", "{code:QABCQ,s:QQ}", "{code:QaQ,s:QQ}",
                               "{list:[10],s:QQ}", "{list:[1,1,1],s:QQ}", "{s:QQ,x:1}"}) {
      EXPECT_FALSE(Matches(*grammar, GemmaCall(breaks))) << breaks;
    }
  }
  plan.tools[0].schema = R"({"properties": {"a": {"const": "<|\"|>"}}})";
  EXPECT_THAT(Compile(plan).status().message(), testing::HasSubstr("cannot spell"));
}

TEST(Gemma4Grammar, AllowsOnlyWhatTheParserReadsAsWholeCalls) {
  OutputPlan plan = PlanOf(Gemma4Format(), kGemma4Framing, kNestedSchema);
  plan.reasoning = Reasoning::kNone;
  plan.call_required = plan.single_call = true;
  const auto grammar = Compile(plan).value();
  const std::vector<std::string> pieces = {R"(<|"|>)", "\"", "\\", "<", "[", "]",
                                           "{",        "}",  ",",  ":", " "};
  std::mt19937 random(1);
  for (int walk = 0; walk < 60; ++walk) {
    const std::unique_ptr<GrammarState> state = grammar->Clone();
    std::string text;
    while (!state->Accept(kEnd)) {
      ASSERT_LT(text.size(), 10000);
      const std::string piece =
          random() % 3 == 0 ? pieces[random() % pieces.size()] : std::string(1, random() % 128);
      if (!state->Allows(std::vector<TokenId>(piece.begin(), piece.end()))) continue;
      ASSERT_TRUE(Feed(*state, piece));
      text += piece;
    }
    const Reply reply = ParsePieces(plan, {text});
    ASSERT_TRUE(reply.whole && reply.text.empty()) << text;
    EXPECT_TRUE(Json::parse(reply.calls.at(0).second).at("s").is_string()) << text;
  }
}

constexpr char kAnalysis[] = "<|channel|>analysis<|message|>Hm <b>.<|end|><|start|>assistant";

TEST(HarmonyReplies, AreSplitByChannel) {
  const OutputPlan plan = PlanOf(HarmonyFormat(), kHarmonyFraming);
  EXPECT_EQ(Parse(plan, absl::StrCat(kAnalysis, kAnalysis, "<|channel|>final<|message|>Yes <|")),
            (Reply{.text = "Yes <|", .reasoning = "Hm <b>.\nHm <b>."}));
  EXPECT_EQ(Parse(plan,
                  "<|channel|>commentary<|message|>A<|start|>assistant<|channel|>final "
                  "<|constrain|>json<|message|>B"),
            Reply{.text = "A\nB"});
  EXPECT_EQ(Parse(plan, absl::StrCat(kAnalysis, "<|channel|>fin")), Reply{.reasoning = "Hm <b>."});
  EXPECT_EQ(Parse(plan, "<|no format"), Reply{.text = "<|no format"});
}

TEST(HarmonyReplies, HaveCallsUnderEveryHeader) {
  const OutputPlan plan = PlanOf(HarmonyFormat(), kHarmonyFraming);
  const std::string arguments = R"({"a":"<|end|>\"<|start|>"})";
  Reply expected = Called({{"f", arguments}}, "Wait.");
  expected.reasoning = "Hm <b>.";
  for (const char* header :
       {"<|channel|>commentary to=functions.f <|constrain|>json",
        "<|channel|>commentary to=functions.f<|constrain|>json",
        "<|channel|>analysis to=functions.f code", " to=functions.f<|channel|>commentary json"}) {
    EXPECT_EQ(
        Parse(plan, absl::StrCat(kAnalysis,
                                 "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant",
                                 header, "<|message|>", arguments)),
        expected);
  }
  const std::string other = "<|channel|>commentary to=python <|constrain|>json<|message|>{}";
  EXPECT_EQ(Parse(plan, other), Reply{.text = other});
}

TEST(HarmonyGrammar, LeavesNoWayRoundAStrictSchema) {
  const auto grammar = Compile(PlanOf(HarmonyFormat(), kHarmonyFraming, kNestedSchema)).value();
  const std::string head = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>";
  EXPECT_TRUE(Matches(*grammar, kAnalysis + head + R"({"s": ""})"));
  for (const char* before : {"", kAnalysis, "<|channel|>final<|message|>A",
                             "<|channel|>final<|message|>A<|end|><|start|>assistant",
                             "<|channel|>analysis<|message|>A<|start|>assistant"}) {
    EXPECT_FALSE(Feed(*grammar->Clone(), before + head + "{}")) << before;
  }
}

TEST(MistralCalls, AreReadInEveryForm) {
  Reply expected = Called({{"f", R"({"a": "]}[TOOL_CALLS]"})"}, {"f", "{}"}}, "See [1].");
  expected.reasoning = "Hm.";
  for (
      const auto& [format, calls] :
      {std::pair{&MistralFormat(), "[TOOL_CALLS]f[ARGS]$[TOOL_CALLS]f[ARGS]{}"},
       {&MistralFormat(), "[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]$[TOOL_CALLS]f[CALL_ID]1[ARGS]{}"},
       {&MistralListFormat(), R"([TOOL_CALLS][{"name": "f", "arguments": $}, {"name": "f"}])"},
       {&MistralListFormat(),
        R"([TOOL_CALLS] [{"name": "f", "arguments": $, "id": "}"}, {"id": "b", "arguments": {}, "name": "f"}])"}}) {
    const std::string text = absl::StrReplaceAll(calls, {{"$", expected.calls[0].second}});
    EXPECT_EQ(Parse(PlanOf(*format, kMistralFraming), "[THINK]Hm.[/THINK]See [1]." + text),
              expected);
  }
}

TEST(MistralCalls, EndTheOutputIfOnlyOneIsAllowed) {
  OutputPlan plan = PlanOf(MistralListFormat(), kMistralFraming);
  plan.single_call = true;
  EXPECT_EQ(
      Parse(plan, R"([TOOL_CALLS][{"name": "f", "arguments": {}, "id": "a"}, {"name": "f"}])"),
      Called({{"f", "{}"}}));
}

}  // namespace
}  // namespace tandem
