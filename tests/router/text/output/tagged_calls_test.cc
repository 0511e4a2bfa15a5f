#include <random>

#include "tests/router/text/output/families.h"
#include "tests/router/text/output/reply.h"

namespace tandem {
namespace {

constexpr char kEveryKind[] = R"({"properties": {"s": {"type": "string"}, "n": {"type": "number"},
    "b": {"type": "boolean"}, "list": {"type": "array"}, "map": {"type": "object"},
    "maybe": {"type": ["string", "null"]}}})";

OutputPlan PlanWithSchema(const ToolFormat& format, const std::string& schema = kEveryKind) {
  return {.calls = &format, .tools = {{"f", schema}, {"get.it", schema}}};
}

// Families differ in the spaces between arguments.
Reply Compact(Reply reply) {
  for (auto& [name, arguments] : reply.calls) {
    if (Json::accept(arguments)) arguments = Json::parse(arguments).dump();
  }
  return reply;
}

class TaggedCalls : public testing::TestWithParam<Family> {
 protected:
  const Family& family_ = GetParam();
  OutputPlan plan_ = PlanWithSchema(*family_.format);
};

INSTANTIATE_TEST_SUITE_P(Each, TaggedCalls, testing::ValuesIn(Families()),
                         testing::PrintToStringParamName());

TEST_P(TaggedCalls, KeepTheTypesAndOrderOfTheirArguments) {
  for (const std::string arguments :
       {"{}", R"({"s":"7","n":-1.5,"b":true,"maybe":null})", R"({"maybe":"none","s":""})",
        R"({"s":"\n 한🙂 \"\\ <b></ <｜ｱ <|x\u0001\n"})",
        R"({"s":"[1]","map":{"z":[],"a":"}"}})"}) {
    EXPECT_EQ(Compact(Parse(plan_, family_.Only("f", Json::parse(arguments)))),
              Called({{"f", arguments}}));
  }
}

TEST_P(TaggedCalls, MayQuoteTheirOwnTagsInJson) {
  const Json arguments = {{"list",
                           {"</parameter></arg_value></｜DSML｜parameter>", "\\",
                            "<|close|>argument<|sep|><|tool_call_end|><｜tool▁call▁end｜>"}}};
  EXPECT_EQ(Compact(Parse(plan_, family_.Only("f", arguments))), Called({{"f", arguments.dump()}}));
}

TEST_P(TaggedCalls, TakeTheSpaceAroundThemAlong) {
  const std::string calls = family_.open + family_.Call("f", {{"n", 1}}) + family_.separator +
                            family_.Call("get.it", Json::object()) + family_.close;
  const Calls both = {{"f", R"({"n":1})"}, {"get.it", "{}"}};
  EXPECT_EQ(Compact(Parse(plan_, "A < b.\n" + calls + "\n")), Called(both, "A < b."));
  EXPECT_EQ(Compact(Parse(plan_, calls + "\nB ")), Called(both, "B "));
}

TEST_P(TaggedCalls, NeedNoSection) {
  EXPECT_EQ(Parse(plan_, family_.Call("f", Json::object()) + family_.close), Called({{"f", "{}"}}));
}

TEST_P(TaggedCalls, OfOtherToolsOrFamiliesStayText) {
  std::vector<std::string> texts = {family_.Only("g", {{"n", 1}}), family_.open + " < \n",
                                    "<tool_call>f(1)</tool_call>"};
  for (const Family& other : Families()) {
    const bool both_glm = other.name.starts_with("Glm") && family_.name.starts_with("Glm");
    if (other.call != family_.call && !both_glm) texts.push_back(other.Only("f", {{"n", 1}}));
  }
  for (const std::string& text : texts) EXPECT_EQ(Parse(plan_, text), Reply{.text = text});
}

TEST_P(TaggedCalls, StreamTheirStrings) {
  for (const char* key : {"s", "maybe"}) {
    const std::string text = family_.Only("f", {{key, "so far, and more"}});
    const OutputPiece piece = OutputParser(plan_, 1).Add(text.substr(0, text.find(", and")));
    ASSERT_EQ(piece.calls.size(), 1);
    EXPECT_EQ(piece.calls[0].name, "f");
    EXPECT_TRUE(piece.calls[0].arguments.ends_with("\"so far")) << piece.calls[0].arguments;
  }
}

TEST_P(TaggedCalls, ThatAreCutOffLeakNoTag) {
  const std::string text = family_.Only("f", {{"s", "a"}, {"n", 12}});
  const std::string all = Parse(plan_, text).calls.at(0).second;
  for (size_t size = 0; size < text.size(); ++size) {
    const Reply reply = ParsePieces(plan_, {text.substr(0, size)});
    EXPECT_EQ(reply.text, reply.calls.empty() ? text.substr(0, size) : "");
    const std::string arguments = reply.calls.empty() ? "" : reply.calls[0].second;
    EXPECT_TRUE(all.starts_with(arguments)) << arguments;
    EXPECT_EQ(reply.whole, arguments == all) << size;
  }
}

TEST_P(TaggedCalls, ThatGoWrongAreNotWhole) {
  const std::string broken = family_.parameter.empty() ? "{\"n\": 1" : family_.Parameter("n", 1);
  const std::string head = family_.call.substr(0, family_.call.find("$ARGUMENTS"));
  EXPECT_EQ(Parse(plan_, absl::StrReplaceAll(head, {{"$NAME", "f"}}) + broken + "<b>Bye"),
            (Reply{.text = "<b>Bye", .calls = {{"f", "{\"n\": 1"}}}));
}

TEST_P(TaggedCalls, EndTheOutputIfOnlyOneIsAllowed) {
  plan_.single_call = true;
  const std::string call = family_.Call("f", Json::object());
  EXPECT_EQ(Parse(plan_, family_.open + call + call + "more"), Called({{"f", "{}"}}));
  OutputParser parser(plan_, 1);
  parser.Add(family_.open + call.substr(0, call.size() - 1));
  EXPECT_FALSE(parser.done());
  parser.Add(">");
  EXPECT_TRUE(parser.done());
}

TEST_P(TaggedCalls, AreReadAlikeHoweverDamagedOnesAreCut) {
  const std::string call = family_.Only("f", {{"s", "a"}, {"list", {"b"}}});
  std::mt19937 random(1);
  int whole = 0;
  for (int round = 0; round < 200; ++round) {
    std::string text = call + call;
    text.insert(random() % text.size(), call.substr(random() % call.size(), random() % 40));
    text.erase(random() % text.size(), random() % 3);
    std::vector<std::string> pieces;
    for (size_t at = 0; at < text.size(); at += pieces.back().size()) {
      pieces.push_back(text.substr(at, 1 + random() % 5));
    }
    const Reply reply = ParsePieces(plan_, pieces);
    EXPECT_EQ(reply, ParsePieces(plan_, {text})) << text;
    whole += reply.whole;
  }
  EXPECT_GT(whole, 20);
  EXPECT_LT(whole, 180);
}

TEST(TaggedValues, AreTypedByTheSchemaWhereTagsShowNoType) {
  for (const auto& [property, text, expected] :
       {std::tuple{R"({"type": "string"})", "true", R"("true")"},
        {R"({"type": "integer"})", " 123456789012345678901 ", "123456789012345678901"},
        {R"({"type": "integer"})", "seven", R"("seven")"},
        {R"({"type": "boolean"})", "True", "true"},
        {R"({"type": "array"})", "['a']", R"("['a']")"},
        {R"({"type": "array"})", R"([1], "x": [2])", R"("[1], \"x\": [2]")"},
        {R"({"type": "array"})", R"(["open)", R"("[\"open")"},
        {R"({"type": "string", "nullable": true})", "None", "null"},
        {R"({"anyOf": [{"type": "string"}, {"type": "integer"}]})", "12", "12"},
        {R"({"anyOf": [{"type": "string"}, {"type": "integer"}]})", "1.5", R"("1.5")"},
        {R"({"oneOf": [{"type": "string"}, {"type": "null"}]})", "12", R"("12")"},
        {R"({"enum": ["1", "2"]})", "1", R"("1")"},
        {R"({"const": 1})", "1", "1"},
        {R"({"allOf": [{"$ref": "#/$defs/text"}]})", "1", R"("1")"},
        {R"({"$ref": "#/properties/v"})", "1", "1"},
        {R"({"$ref": "nowhere", "type": 7, "anyOf": "x"})", "1", "1"},
        {"{}", R"({"a": 1})", R"({"a": 1})"},
        {"{}", "007", R"("007")"},
        {"{}", R"("quoted")", R"("\"quoted\"")"}}) {
    const std::string schema = std::string(R"({"$defs": {"text": {"type": "string"}},)") +
                               R"("properties": {"v": )" + property + "}}";
    EXPECT_EQ(
        Parse(PlanWithSchema(QwenXmlFormat(), schema), Families()[0].Only("f", {{"v", text}})),
        Called({{"f", std::string("{\"v\": ") + expected + "}"}}))
        << property;
  }
}

TEST(TaggedValues, MayBeSpelledOtherwise) {
  const Reply expected = Called({{"f", R"({"n": 7})"}});
  EXPECT_EQ(Parse(PlanWithSchema(GlmFormat()),
                  "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>"),
            expected);
  EXPECT_EQ(Parse(PlanWithSchema(QwenXmlFormat()),
                  "<tool_call><function=f><parameter=n>7</parameter></function></tool_call>"),
            expected);
  EXPECT_EQ(Parse(PlanWithSchema(KimiK2Format()),
                  "<|tool_call_begin|> f:0 <|tool_call_argument_begin|> {\"n\": 7} "),
            expected);
  EXPECT_EQ(
      Parse(PlanWithSchema(KimiK3Format()), Families().back().Only("f", {{"&amp;quot;&quot;", 1}})),
      Called({{"f", R"({"&quot;\"": 1})"}}));
}

TEST(TaggedValues, ThatAreLongAreNotHeldForEver) {
  const std::string filler(kMaxHeldBytes, 'n');
  for (const Json& arguments : {Json{{"list", {filler}}}, Json{{"maybe", filler + "n"}}}) {
    const std::string text = Families()[1].Only("f", arguments);
    OutputParser parser(PlanWithSchema(GlmFormat()), 1);
    const size_t end = text.find("</arg_value>");
    std::string json = parser.Add(text.substr(0, end)).calls.at(0).arguments;
    EXPECT_GT(json.size(), kMaxHeldBytes);
    json += parser.Finish(text.substr(end)).calls.at(0).arguments;
    EXPECT_TRUE(parser.has_whole_calls() && Json::parse(json) == arguments);
  }
}

TEST(KimiK3Replies, LoseTheirFrame) {
  const std::string thought = "a<|close|>think<|close|>think<|sep|><|open|>response<|sep|>";
  const std::string answer = "b<|close|>r<|close|>response<|sep|>";
  const std::string end = "<|close|>message<|sep|>";
  OutputPlan plan = {.framing = &kKimiK3Framing};
  EXPECT_EQ(Parse(plan, answer + end), Reply{.text = "b<|close|>r"});
  plan = PlanWithSchema(KimiK3Format());
  plan.framing = &kKimiK3Framing;
  plan.reasoning = Reasoning::kOpened;
  EXPECT_EQ(Parse(plan, thought + answer + Families().back().Only("f", Json::object()) + end),
            (Reply{"b<|close|>r", {{"f", "{}"}}, "a<|close|>think", /*whole=*/true}));
}

}  // namespace
}  // namespace tandem
