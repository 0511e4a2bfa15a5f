#include <gmock/gmock.h>

#include <random>

#include "absl/strings/ascii.h"
#include "tests/router/text/output/compiled_grammar.h"
#include "tests/router/text/output/families.h"
#include "tests/router/text/output/reply.h"

namespace tandem {
namespace {

constexpr char kSchema[] = R"({"type": "object", "required": ["s"], "$defs": {"digit":
      {"type": "integer", "minimum": 0, "maximum": 9}},
    "properties": {
      "s": {"type": "string"},
      "digit": {"$ref": "#/$defs/digit"},
      "unit": {"enum": ["1", "a\"b", null]},
      "code": {"type": "string", "pattern": "^[A-Z]\\\\.+$", "maxLength": 4},
      "found": {"type": "string", "pattern": "\\d"},
      "short": {"type": "string", "minLength": 1, "maxLength": 2},
      "either": {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/digit"},
                           {"type": "array", "items": {"type": "string"}}]},
      "flag": {"type": "boolean"}}})";

bool FitsSchema(const Json& arguments) {
  const auto is_digit = [](const Json& v) { return v.is_number_integer() && v >= 0 && v <= 9; };
  const auto is_text = [](const Json& v, int min, int max) {
    if (!v.is_string()) return false;
    const int size =
        std::ranges::count_if(v.get<std::string>(), [](char c) { return (c & 0xC0) != 0x80; });
    return size >= min && size <= max;
  };
  return arguments.contains("s") &&
         std::ranges::all_of(arguments.get_ref<const Json::object_t&>(), [&](const auto& item) {
           const std::string& key = item.first;
           const Json& v = item.second;
           if (key == "s") return v.is_string();
           if (key == "digit") return is_digit(v);
           if (key == "unit") return v == "1" || v == "a\"b" || v.is_null();
           if (key == "found")
             return std::ranges::any_of(v.get<std::string>(), absl::ascii_isdigit);
           if (key == "short") return is_text(v, 1, 2);
           if (key == "code") {
             return is_text(v, 3, 4) && absl::ascii_isupper(v.get<std::string>()[0]) &&
                    v.get<std::string>()[1] == '\\';
           }
           if (key == "flag") return v.is_boolean();
           return key == "either" && (v.is_string() || is_digit(v) ||
                                      (v.is_array() && std::ranges::all_of(v, &Json::is_string)));
         });
}

class TaggedGrammar : public testing::TestWithParam<Family> {
 protected:
  const Family& family_ = GetParam();
  OutputPlan plan_ = {
      .calls = family_.format,
      .tools = {{"f", kSchema, /*strict=*/true}, {"f2", R"({"type": "object", "properties": {}})"}},
      .call_required = true};
};

INSTANTIATE_TEST_SUITE_P(Each, TaggedGrammar, testing::ValuesIn(Families()),
                         testing::PrintToStringParamName());

TEST_P(TaggedGrammar, AllowsTheCallsThatFitAndNoOthers) {
  const auto grammar = Compile(plan_).value();
  for (const char* text :
       {R"({"s": ""})", R"({"s": "\n<b>\"é\\</ <|\n", "digit": 9, "unit": "1", "flag": false})",
        R"({"s": "7", "unit": null, "code": "A\\é", "short": "é\"", "either": "<p>"})",
        R"({"s": "", "either": ["</parameter></arg_value>"]})", R"({"s": "", "either": 3})", "{}",
        R"({"s": "", "digit": 10})", R"({"s": "", "unit": "2"})", R"({"s": "", "code": "a\\b"})",
        R"({"s": "", "code": "A\\bcd"})", R"({"s": "", "short": ""})",
        R"({"s": "", "short": "abc"})", R"({"s": "", "either": 33})", R"({"s": "", "either": [3]})",
        R"({"s": "", "other": 1})", R"({"s": "", "found": "a \"1\" b"})",
        R"({"s": "", "found": "a"})"}) {
    const Json arguments = Json::parse(text);
    const std::string call = family_.Only("f", arguments);
    EXPECT_EQ(Matches(*grammar, call), FitsSchema(arguments)) << call;
    EXPECT_EQ(Json::parse(ParsePieces(plan_, {call}).calls.at(0).second), arguments);
  }
  EXPECT_EQ(Matches(*grammar, family_.Only("f", {{"s", 7}})), !family_.shows_types());
}

TEST_P(TaggedGrammar, FollowsTheToolChoice) {
  const std::string good = family_.Call("f", {{"s", "a"}});
  const std::string one = family_.open + good + family_.close;
  const std::string two = family_.open + good + family_.separator + good + family_.close;
  const std::string bad = family_.Call("f", {{"digit", 1}});
  const std::vector<std::string> texts = {
      one,
      two,
      family_.Only("f2", Json::object()),
      "Hi <",
      "Hi " + one + "!",
      family_.Only("f2", {{"x", {1}}, {"y", "{"}}),  // Not strict, but for a required call.
      family_.open + bad + family_.close,
      "<" + bad,
      family_.Only("g", Json::object())};
  const auto allowed = [&] {
    const auto grammar = Compile(plan_).value();
    std::string flags;
    for (const std::string& text : texts) flags += Matches(*grammar, text) ? '+' : '-';
    return flags;
  };
  EXPECT_EQ(allowed(), "+++------");
  plan_.single_call = true;
  EXPECT_EQ(allowed(), "+-+------");
  plan_.single_call = plan_.call_required = false;
  EXPECT_EQ(allowed(), "++++++---");
}

// The walks are drawn to the tags' own pieces, which is where parser and grammar could disagree.
TEST_P(TaggedGrammar, AllowsOnlyWhatTheParserReadsAsFittingCalls) {
  const auto grammar = Compile(plan_).value();
  const std::string sample = family_.Only("f", {{"s", ""}, {"either", {""}}});
  std::vector<std::string> pieces = {"\"", "\\", "\n", "[", "]", "{", "}", "7", "é", "null"};
  for (size_t at = 0; (at = sample.find('<', at)) != sample.npos; ++at) {
    pieces.push_back(sample.substr(at, sample.find('>', at) + 1 - at));
    pieces.push_back(sample.substr(at, sample.find('<', at + 1) - at));
    pieces.push_back("<");
  }
  pieces.insert(pieces.end(), {"\n</parameter>", "<|close|>argument<|sep|>"});
  std::mt19937 random(1);
  int finished = 0;
  for (int walk = 0; walk < 40; ++walk) {
    const std::unique_ptr<GrammarState> state = grammar->Clone();
    std::string text;
    while (text.size() < 1000 && !state->Accept(kEnd)) {
      std::string piece = pieces[random() % pieces.size()];
      const std::vector<uint8_t> spelling(piece.begin(), piece.end());
      if (random() % 4 == 0 ||
          !state->Allows(std::vector<TokenId>(spelling.begin(), spelling.end()))) {
        const std::vector<uint32_t> mask = state->Mask();
        std::string bytes;
        for (int i = 0; i < 256; ++i) bytes.append(mask[i / 32] >> (i % 32) & 1, i);
        ASSERT_FALSE(bytes.empty()) << text;
        // Other characters come whole, as pieces, unless only their bytes are allowed.
        if (absl::ascii_isascii(bytes[0])) std::erase_if(bytes, [](uint8_t c) { return c > 127; });
        piece = bytes[random() % bytes.size()];
      }
      ASSERT_TRUE(Feed(*state, piece)) << text << piece;
      text += piece;
    }
    if (!state->complete()) continue;
    ++finished;
    const Reply reply = ParsePieces(plan_, {text});
    ASSERT_TRUE(reply.whole && reply.text.empty()) << text;
    for (const auto& [name, arguments] : reply.calls) {
      EXPECT_TRUE(name == "f" ? FitsSchema(Json::parse(arguments)) : arguments == "{}") << text;
    }
  }
  EXPECT_GT(finished, 30);
}

TEST(TaggedGrammars, RefuseWhatTheyCannotEnforce) {
  for (const auto& [schema, error] :
       {std::pair{R"({"properties": {"a<b": {}}})",
                  "cannot spell the property's name (at #/properties/a<b)"},
        {R"({"properties": {"a": {"enum": ["1", 1]}}})", R"(cannot spell the string "1")"},
        {R"({"properties": {"a": {"const": "</arg_value>"}}})", "cannot spell the string"},
        {R"({"properties": {"a": {"anyOf": [{"$ref": "#/properties/a"}]}}})", "circular"}}) {
    OutputPlan plan = {
        .calls = &GlmFormat(), .tools = {{"f", schema, /*strict=*/true}}, .call_required = true};
    EXPECT_THAT(Compile(plan).status().message(), testing::HasSubstr(error));
    plan.tools[0].strict = false;
    EXPECT_TRUE(Compile(plan).ok());
  }
}

}  // namespace
}  // namespace tandem
