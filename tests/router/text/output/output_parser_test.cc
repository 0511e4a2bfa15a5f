#include "router/text/output/output_parser.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "tests/router/text/output/reply.h"

namespace tandem {
namespace {

OutputPlan Plan(const ToolFormat& format, Reasoning reasoning = Reasoning::kNone) {
  return {.reasoning = reasoning, .calls = &format, .tools = {{.name = "f"}, {.name = "get.it"}}};
}

Reply Hermes(const std::string& text) { return Parse(Plan(HermesFormat()), text); }
Reply Llama(const std::string& text) { return Parse(Plan(Llama3Format()), text); }

std::string HermesCall(std::string_view arguments) {
  return absl::StrCat("<tool_call>\n{\"name\": \"f\", \"arguments\": ", arguments,
                      "}\n</tool_call>");
}

std::string LlamaCall(std::string_view arguments) {
  return absl::StrCat(R"({"name": "f", "parameters": )", arguments, "}");
}

TEST(Calls, KeepTheirArgumentsByteForByte) {
  for (const std::string arguments :
       {"{}", R"({"n": 7})", R"({"z":1.50,"a":[{"b":{}}],"big":123456789012345678901234567890})",
        R"({"s": "</tool_call> } \" \\", "한": "🙂"})"}) {
    EXPECT_EQ(Hermes(HermesCall(arguments)), Called({{"f", arguments}}));
    EXPECT_EQ(Llama(LlamaCall(arguments)), Called({{"f", arguments}}));
    EXPECT_EQ(Llama(" <|python_tag|>" + LlamaCall(arguments) + "\n"), Called({{"f", arguments}}));
    EXPECT_EQ(Hermes("<tool_call>{\"arguments\":" + arguments + ",\"name\":\"f\"}</tool_call>"),
              Called({{"f", arguments}}));
  }
}

TEST(Calls, MayBeSpelledOtherwise) {
  EXPECT_EQ(Hermes(R"(<tool_call>{"name":"get.it"}</tool_call>)"), Called({{"get.it", "{}"}}));
  EXPECT_EQ(Hermes(HermesCall(R"("{\"n\": 7}")")), Called({{"f", R"({"n": 7})"}}));
  EXPECT_EQ(Hermes(R"(<tool_call>{"name":"f","arguments":{}})"), Called({{"f", "{}"}}));
  EXPECT_EQ(Hermes(R"(<tool_call>{"name":"f","arguments":{}</tool_call>)"), Called({{"f", "{}"}}));
  EXPECT_EQ(Hermes(R"(<tool_call>{"name":"f"} <tool_call>{"name":"f"})"),
            Called({{"f", "{}"}, {"f", "{}"}}));
  EXPECT_EQ(Llama(R"({"type": "function", "name": "f", "parameters": {}})"), Called({{"f", "{}"}}));
}

TEST(Calls, TakeTheSpaceAroundThemAlong) {
  const Calls two = {{"f", "{}"}, {"f", R"({"n": 7})"}};
  EXPECT_EQ(Hermes("A < b.\n\n" + HermesCall("{}") + "\n" + HermesCall(R"({"n": 7})") + "\n"),
            Called(two, "A < b."));
  EXPECT_EQ(Hermes("A\n" + HermesCall("{}") + "\nB "), Called({{"f", "{}"}}, "A\nB "));
  EXPECT_EQ(Hermes(HermesCall("{}") + "\nB"), Called({{"f", "{}"}}, "B"));
  EXPECT_EQ(Llama(LlamaCall("{}") + "; " + LlamaCall(R"({"n": 7})")), Called(two));
  EXPECT_EQ(Llama("Wait. <|python_tag|>" + LlamaCall("{}")), Called({{"f", "{}"}}, "Wait."));
}

TEST(Calls, OfTheGeneralFormatComeInAList) {
  OutputPlan plan = Plan(GeneralFormat());
  const std::string first = R"({"name": "f", "arguments": {"s": "]</tool_call>"}})";
  const std::string second = R"({"name": "get.it"})";
  const Calls both = {{"f", R"({"s": "]</tool_call>"})"}, {"get.it", "{}"}};
  for (const char* layout :
       {"<tool_call>[$0, $1]</tool_call>", "<tool_call> [\n$0,\n$1,\n]\n</tool_call>\n",
        "<tool_call>[$0 $1", "<tool_call>[$0</tool_call><tool_call>[$1]",
        "<tool_call>\n$0\n</tool_call>\n<tool_call>$1</tool_call>"}) {
    const std::string text = absl::StrReplaceAll(layout, {{"$0", first}, {"$1", second}});
    EXPECT_EQ(Parse(plan, "So.\n" + text), Called(both, "So."));
    OutputPlan single = plan;
    single.single_call = true;
    EXPECT_EQ(Parse(single, text), Called({both[0]}));
  }
  plan.single_call = true;
  EXPECT_EQ(Parse(plan, "<tool_call>[]</tool_call>No need."), Reply{.text = "No need."});
  for (const std::string text :
       {"<tool_call>[[", "<tool_call>]", "[1]", R"(<tool_call>[{"name": "g"}])"}) {
    EXPECT_EQ(Parse(plan, text), Reply{.text = text});
  }
}

TEST(Calls, StreamTheirArguments) {
  OutputParser parser(Plan(HermesFormat()), 1);
  EXPECT_EQ(parser.Add("Hi <tool_call>\n{\"name\": \"f\""), OutputPiece{.text = "Hi"});
  const OutputPiece first = parser.Add(R"(, "arguments": {"n)");
  ASSERT_EQ(first.calls.size(), 1);
  EXPECT_EQ(first.calls[0].name, "f");
  EXPECT_EQ(first.calls[0].arguments, R"({"n)");
  EXPECT_EQ(parser.Add("\": 7").calls, std::vector<CallPiece>{{.arguments = "\": 7"}});
}

TEST(Calls, DoNotHoldBackOtherJson) {
  OutputParser parser(Plan(Llama3Format()), 1);
  EXPECT_EQ(parser.Add(R"({"answer": "a)").text, R"({"answer": "a)");
}

TEST(Calls, ThatAreMalformedStayText) {
  for (const std::string text : {
           " plain < text <tool <<tool_call \n",
           "<tool_call>\nf(1)\n</tool_call>",
           R"(<tool_call>{"name": "unknown", "arguments": {"n": 7}}</tool_call>)",
           R"(<tool_call>{"name": 7, "arguments": {}}</tool_call>)",
           R"(<tool_call>{"name": {}, "arguments": {}}</tool_call>)",
           R"(<tool_call>{"name": "f" "arguments": {}}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": "one"}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": ""}</tool_call>)",
           R"(<tool_call>{"name": "f", "arguments": "{}\u0000x"}</tool_call>)",
           R"(<tool_call>{"name": "f", "name": "f"}</tool_call>)",
           R"(<tool_call>{"type": "person", "name": "f"}</tool_call>)",
           R"(<tool_call>{"arguments": {oops}, "name": "f"}</tool_call>)",
           R"(<tool_call>{"arguments": {"n": 7</tool_call>)",
           R"(<tool_call>{}</tool_call>)",
           R"({"name": "Ada", "parameters": {}})",
           R"({"name": "f", "age": 3})",
           R"(Write {"name": "f", "parameters": {}})",
           "<|python_tag|>print(1)",
       }) {
    EXPECT_EQ(Hermes(text), Reply{.text = text});
    // Llama's parser sees no call in these either, since text precedes the object.
    EXPECT_EQ(Llama(text), Reply{.text = text});
  }
}

TEST(Calls, ThatGoWrongOnceAnnouncedLoseNothing) {
  EXPECT_EQ(Hermes(HermesCall("{oops}")), (Reply{.calls = {{"f", "{oops}"}}}));
  EXPECT_EQ(Hermes(R"(<tool_call>{"name": "f", "arguments": {"n": 7</tool_call>Bye)"),
            (Reply{.text = "Bye", .calls = {{"f", R"({"n": 7)"}}}));
  EXPECT_EQ(Hermes(HermesCall(R"({}, "id": 1)")),
            Called({{"f", "{}"}}, ", \"id\": 1}\n</tool_call>"));
  EXPECT_EQ(Hermes(R"(<tool_call>{"name": "f"}</b>)"), Called({{"f", "{}"}}, "</b>"));
}

TEST(Calls, MayBeCutOffAnywhere) {
  const std::string arguments = R"({"n": 7})";
  for (const auto& [format, text] : {std::pair{&HermesFormat(), HermesCall(arguments)},
                                     std::pair{&Llama3Format(), LlamaCall(arguments)}}) {
    const size_t begin = text.find(arguments);
    for (size_t size = 0; size < text.size(); ++size) {
      const Reply expected = size <= begin
                                 ? Reply{.text = text.substr(0, size)}
                                 : Reply{.calls = {{"f", arguments.substr(0, size - begin)}},
                                         .whole = size >= begin + arguments.size()};
      EXPECT_EQ(Parse(Plan(*format), text.substr(0, size)), expected);
    }
  }
}

TEST(Calls, EndTheOutputIfOnlyOneIsAllowed) {
  for (const auto& [format, call] : {std::pair{&HermesFormat(), HermesCall("{}")},
                                     std::pair{&Llama3Format(), LlamaCall("{}")}}) {
    OutputPlan plan = Plan(*format);
    plan.single_call = true;
    EXPECT_EQ(Parse(plan, absl::StrCat(call, "\n", call, "more")), Called({{"f", "{}"}}));
    OutputParser parser(plan, 1);
    parser.Add(call.substr(0, call.size() - 1));
    EXPECT_FALSE(parser.done());
    parser.Add(call.substr(call.size() - 1));
    EXPECT_TRUE(parser.done());
  }
}

TEST(Calls, HaveIdsThatDependOnTheRequestAlone) {
  const auto ids = [](uint64_t seed, uint32_t choice, const std::vector<TokenId>& prompt) {
    OutputParser parser(Plan(HermesFormat()), CallIdSeed(seed, choice, prompt));
    const OutputPiece piece = parser.Finish(HermesCall("{}") + HermesCall("{}"));
    return std::vector{piece.calls.at(0).id, piece.calls.at(1).id};
  };
  EXPECT_EQ(ids(0, 0, {1, 2}), ids(0, 0, {1, 2}));
  std::set<std::string> all;
  for (const auto& pair : {ids(0, 0, {1, 2}), ids(1, 0, {1, 2}), ids(0, 1, {1, 2}),
                           ids(0, 0, {2, 1}), ids(0, 0, {1, 2, 0})}) {
    all.insert(pair.begin(), pair.end());
  }
  EXPECT_EQ(all.size(), 10);
}

TEST(ReasoningText, IsSeparatedWhereverItBegins) {
  const Reply expected{.text = "Yes </think>\n", .reasoning = "a\n\n<</thin b"};
  const std::string rest = "a\n\n<</thin b\n</think>\n\nYes </think>\n";
  EXPECT_EQ(Parse({.reasoning = Reasoning::kPossible}, " \n<think>\n" + rest), expected);
  EXPECT_EQ(Parse({.reasoning = Reasoning::kOpened}, "\n" + rest), expected);
  EXPECT_EQ(Parse({.reasoning = Reasoning::kContinued}, "\nb</think>c"),
            (Reply{.text = "c", .reasoning = "\nb"}));
  EXPECT_EQ(Parse({.reasoning = Reasoning::kPossible}, "<think>\n\n</think>\n\nc"),
            Reply{.text = "c"});
}

TEST(ReasoningText, OpensOnlyAtTheStartAndOnlyIfTheModelReasons) {
  for (const std::string text : {" a <think>b</think>", "\n<thin", "<thinker>", "< think>", " "}) {
    EXPECT_EQ(Parse({.reasoning = Reasoning::kPossible}, text), Reply{.text = text});
  }
  EXPECT_EQ(Parse({}, "<think>a</think>b"), Reply{.text = "<think>a</think>b"});
}

TEST(ReasoningText, MayBeCutOff) {
  EXPECT_EQ(Parse({.reasoning = Reasoning::kOpened}, "a\n</thi"), Reply{.reasoning = "a\n</thi"});
}

TEST(ReasoningText, KeepsItsCallsIfTheAnswerHasOthers) {
  const std::string call = HermesCall("{}");
  EXPECT_EQ(Parse(Plan(HermesFormat(), Reasoning::kPossible),
                  absl::StrCat("<think>", call, "</think>\n\n", call)),
            (Reply{.calls = {{"f", "{}"}}, .reasoning = call, .whole = true}));
  EXPECT_EQ(Parse(Plan(HermesFormat(), Reasoning::kPossible), "\n" + call), Called({{"f", "{}"}}));
}

TEST(ReasoningText, MayEndInCalls) {
  OutputPlan plan = Plan(HermesFormat(), Reasoning::kOpened);
  const std::string thought = absl::StrCat("Or ", HermesCall("{oops}"), " é <");
  const std::string text =
      absl::StrCat(thought, "\n\n", HermesCall("{}"), "\n", HermesCall(R"({"n": 7})"));
  Reply expected = {
      .calls = {{"f", "{}"}, {"f", R"({"n": 7})"}}, .reasoning = thought, .whole = true};
  for (const char* end : {"", "\n", "</think>", "\n</think>\n\n"}) {
    EXPECT_EQ(Parse(plan, text + end), expected);
  }
  plan.single_call = true;
  expected.calls.pop_back();
  expected.text = "Wait.";
  EXPECT_EQ(Parse(plan, text + "</think>Wait."), expected);
}

TEST(ReasoningText, KeepsCallsThatItGoesOnFromOrThatAreNotWhole) {
  const std::string call = HermesCall(R"({"n": 7})");
  for (const std::string& text : {call + "\nNo.", call + " <tool", HermesCall("{oops}"),
                                  call + call.substr(0, call.find('7'))}) {
    EXPECT_EQ(Parse(Plan(HermesFormat(), Reasoning::kOpened), text), Reply{.reasoning = text});
  }
  const std::string huge =
      HermesCall(absl::StrCat(R"({"s": ")", std::string(kMaxHeldBytes, 'a'), "\"}"));
  EXPECT_TRUE(ParsePieces(Plan(HermesFormat(), Reasoning::kOpened), {huge}) ==
              Reply{.reasoning = huge});
}

TEST(ReasoningText, KeepsCallsThatAGrammarWouldHaveToCheck) {
  std::vector<OutputPlan> plans(3, Plan(HermesFormat(), Reasoning::kOpened));
  plans[0].tools[0].strict = true;
  plans[1].call_required = true;
  plans[2].constrained = true;
  for (const OutputPlan& plan : plans) {
    EXPECT_EQ(Parse(plan, HermesCall("{}")), Reply{.reasoning = HermesCall("{}")});
  }
}

TEST(ReasoningText, LosesNothingUnlessItEndsInCalls) {
  const std::vector<std::string> fragments = {HermesCall("{}"),
                                              "<tool_call>",
                                              "</tool_call>",
                                              "<",
                                              " ",
                                              "é",
                                              R"({"name": "f", "arguments": {)",
                                              "}"};
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::string text;
    for (int i = 0; i < 5; ++i) text += fragments[random() % fragments.size()];
    text += "End.";
    EXPECT_EQ(Parse(Plan(HermesFormat(), Reasoning::kOpened), text), Reply{.reasoning = text});
  }
}

TEST(OutputParser, LeavesRawOutputAlone) {
  OutputPlan plan = Plan(HermesFormat(), Reasoning::kPossible);
  plan.raw = true;
  const std::string text = "<think>\na</think>\n" + HermesCall("{}");
  EXPECT_EQ(Parse(plan, text), Called({}, text));
}

TEST(OutputParser, ReadsRandomFragmentsAlikeHoweverTheyAreCut) {
  const std::vector<std::string> fragments = {"<tool_call>",
                                              "</tool_call>",
                                              "<|python_tag|>",
                                              "<think>",
                                              "</think>",
                                              "{",
                                              "}",
                                              "\"",
                                              "\\",
                                              "<",
                                              "\n",
                                              ",",
                                              ":",
                                              ";",
                                              "é",
                                              R"({"name": "f")",
                                              R"(, "arguments": {)",
                                              R"("type")",
                                              R"(<tool_call>{"name": "f", "arguments": {)"};
  std::mt19937 random(1);
  int with_calls = 0;
  for (int round = 0; round < 1000; ++round) {
    std::string text;
    for (int i = 0; i < 8; ++i) text += fragments[random() % fragments.size()];
    const Reply reply = Parse(Plan(round % 2 ? HermesFormat() : Llama3Format()), text);
    with_calls += !reply.calls.empty();
    if (reply.calls.empty()) {
      EXPECT_EQ(reply.text, text);
    }
  }
  EXPECT_GT(with_calls, 100);
}

// Quadratic work on these would outlast the test's time limit.
TEST(OutputParser, ReadsAMegabyteByteByByteInSmallPieces) {
  for (const auto& [start, unit] : {std::pair{"", " "},
                                    {"", "<tool_call>"},
                                    {"<think>a", "\n"},
                                    {"<tool_call>{", "\"name\" "},
                                    {"<tool_call>{\"arguments\": ", "{\"a\":"},
                                    {"<tool_call>{\"name\": \"f\", \"arguments\": ", "{\"a\":"}}) {
    std::string text = start;
    while (text.size() < 1'000'000) text += unit;
    OutputParser parser(Plan(HermesFormat(), Reasoning::kPossible), 1);
    size_t released = 0;
    size_t largest = 0;
    for (size_t i = 0; i <= text.size(); ++i) {
      const OutputPiece piece = i < text.size() ? parser.Add({&text[i], 1}) : parser.Finish();
      largest = std::max(largest, piece.text.size() + piece.reasoning.size());
      released += piece.text.size() + piece.reasoning.size();
      if (!piece.calls.empty()) released += piece.calls[0].arguments.size();
    }
    EXPECT_LT(largest, 1 << 19);
    EXPECT_GE(released, text.size() - std::string_view(start).size());
  }
}

}  // namespace
}  // namespace tandem
