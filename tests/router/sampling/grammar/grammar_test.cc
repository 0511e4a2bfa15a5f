#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <future>
#include <iterator>
#include <random>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/substitute.h"
#include "router/sampling/grammar/child_process.h"
#include "router/sampling/grammar/compile_server.h"
#include "router/sampling/grammar/grammar_compiler.h"
#include "router/sampling/grammar/xgrammar_adapter.h"
#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::StartsWith;
using Kind = GrammarSpec::Kind;
using Result = absl::StatusOr<std::unique_ptr<GrammarState>>;
using namespace std::chrono_literals;

testing::Matcher<absl::Status> StatusIs(
    absl::StatusCode code, const testing::Matcher<std::string_view>& message = testing::_) {
  return AllOf(testing::Property(&absl::Status::code, code),
               testing::Property(&absl::Status::message, message));
}

// Ids below 256 are bytes. The model has more ids than the tokenizer.
enum : TokenId { kAb = 256, kQuoteAbc, kBQuote, kEnd, kOtherEnd, kSpecial, kToolCall, kThought };
constexpr int kVocabSize = 300;

const Tokenizer& SmallTokenizer() {
  static const std::unique_ptr<Tokenizer> tokenizer = [] {
    std::string bytes;
    for (int i = 0; i < 256; ++i) absl::StrAppendFormat(&bytes, R"("<0x%02X>": %d, )", i, i);
    const TemporaryFolder folder;
    folder.Write("tokenizer.json",
                 R"({"model": {"type": "BPE", "byte_fallback": true, "merges": [], "vocab": {)" +
                     bytes +
                     R"("ab": 256, "\"abc": 257, "b\"": 258}},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
        "added_tokens": [{"content": "<end>", "special": true}, {"content": "<eot>"},
          {"content": "<s>", "special": true}, {"content": "<tool_call>"},
          {"content": "</think>"}]})");
    return Must(Tokenizer::Load(folder.path()));
  }();
  return *tokenizer;
}

std::unique_ptr<GrammarCompiler> NewCompiler(GrammarLimits limits = {5min, 10min}) {
  return std::make_unique<GrammarCompiler>(SmallTokenizer(), kVocabSize,
                                           std::vector<TokenId>{kEnd, kOtherEnd}, limits);
}

std::future<Result> Submit(GrammarCompiler& compiler, const GrammarSpec& spec,
                           const std::string& tenant = "") {
  auto promise = std::make_shared<std::promise<Result>>();
  compiler.Compile(spec, tenant, [promise](Result r) { promise->set_value(std::move(r)); });
  return promise->get_future();
}

bool Ready(const std::future<Result>& future) {
  return future.wait_for(0s) == std::future_status::ready;
}

// The state outlives its compiler.
Result TryCompile(const GrammarSpec& spec) { return Submit(*NewCompiler(), spec).get(); }

std::unique_ptr<GrammarState> Compile(const GrammarSpec& spec) { return Must(TryCompile(spec)); }

std::vector<TokenId> Allowed(GrammarState& state) {
  const std::vector<uint32_t> mask = state.Mask();
  EXPECT_EQ(mask.size(), (kVocabSize + 31) / 32);
  std::vector<TokenId> tokens;
  for (TokenId token = 0; token < mask.size() * 32; ++token) {
    if ((mask[token / 32] >> (token % 32) & 1) != 0) tokens.push_back(token);
  }
  return tokens;
}

bool Feed(GrammarState& state, std::string_view text) {
  return std::ranges::all_of(text, [&](uint8_t byte) { return state.Accept(byte); });
}

bool Matches(const GrammarState& start, std::string_view text) {
  const std::unique_ptr<GrammarState> state = start.Clone();
  return Feed(*state, text) && state->Accept(kEnd);
}

// Nested counts over an empty match, whose parses multiply at every level.
GrammarSpec Pathological() {
  std::string text = "root ::= r0\nr60 ::= [a-z]?\n";
  for (int i = 0; i < 60; ++i) {
    absl::StrAppendFormat(&text, "r%d ::= (r%d r%d?){0,120}\n", i, i + 1, i + 1);
  }
  return {Kind::kEbnf, text};
}

TEST(GrammarState, AllowsEndTokensExactlyAtWholeMatches) {
  const auto state = Compile({Kind::kRegex, "ab?c?"});
  EXPECT_THAT(Allowed(*state), ElementsAre('a', kAb));
  EXPECT_FALSE(state->Accept(kEnd));
  ASSERT_TRUE(state->Accept(kAb));
  EXPECT_THAT(Allowed(*state), ElementsAre('c', kEnd, kOtherEnd));
  EXPECT_FALSE(state->complete());
  ASSERT_TRUE(state->Accept('c'));
  EXPECT_TRUE(state->complete());
  EXPECT_THAT(Allowed(*state), ElementsAre(kEnd, kOtherEnd));
}

TEST(GrammarState, RefusedTokenChangesNothing) {
  const auto state = Compile({Kind::kEbnf, R"(root ::= "ac")"});
  for (const TokenId token : std::vector<TokenId>{kAb, kSpecial, kEnd, 299, kVocabSize, -1}) {
    EXPECT_FALSE(state->Accept(token)) << token;
  }
  EXPECT_TRUE(Matches(*state, "ac"));
}

TEST(GrammarState, ClonesAreIndependent) {
  const auto state = Compile({Kind::kRegex, "a(b|c)"});
  ASSERT_TRUE(state->Accept('a'));
  const auto clone = state->Clone();
  ASSERT_TRUE(clone->Accept('b'));
  EXPECT_TRUE(clone->complete());
  EXPECT_THAT(Allowed(*state), ElementsAre('b', 'c'));
}

TEST(GrammarState, AddedTokensMatchTextUnlessSpecialOrEnding) {
  EXPECT_THAT(Allowed(*Compile({Kind::kRegex, "<(s|end|eot|tool_call)>"})),
              ElementsAre('<', kToolCall));
}

TEST(GrammarState, HoldsOnlyAfterTheMarker) {
  const auto state = Compile({Kind::kRegex, "\\d", "</think>"});
  EXPECT_TRUE(Matches(*state, "</think>1"));
  EXPECT_TRUE(Matches(*state, "any </thin <</think>1"));
  EXPECT_FALSE(Matches(*state, "1"));
  EXPECT_FALSE(Matches(*state, "</think>x</think>1"));
  ASSERT_TRUE(state->Accept(kThought));
  EXPECT_EQ(Allowed(*state).size(), 10);

  const auto json = Compile({Kind::kJsonSchema, R"({"maxLength": 2})", "</think>"});
  EXPECT_TRUE(Matches(*json, "\"a long quote\" and \"</think>\n\n\"ab\""));
  EXPECT_FALSE(Matches(*json, "</think>\"abc\""));
}

void ExpectMasksAgreeWithAccept(const GrammarSpec& spec, int steps = 30) {
  SCOPED_TRACE(spec.text);
  const auto start = Compile(spec);
  std::mt19937 random(0);
  for (int walk = 0; walk < 10; ++walk) {
    const auto state = start->Clone();
    for (int step = 0; step < steps && !state->complete(); ++step) {
      std::vector<TokenId> accepted;
      for (TokenId token = 0; token < kVocabSize; ++token) {
        if (state->Clone()->Accept(token)) accepted.push_back(token);
      }
      ASSERT_EQ(Allowed(*state), accepted);
      ASSERT_THAT(accepted, testing::Not(IsEmpty()));
      ASSERT_TRUE(state->Accept(accepted[random() % accepted.size()]));
    }
  }
}

TEST(GrammarState, MaskAgreesWithAccept) {
  ExpectMasksAgreeWithAccept(
      {Kind::kJsonSchema, R"({"items": {"minLength": 2, "maxLength": 3}, "minItems": 3})"});
}

// Whether the token "ab" is allowed inside x depends on what called x, or on how often.
TEST(GrammarState, ACachedMaskServesOnlyItsOwnContext) {
  const std::string x = "\nx ::= \"a\" | \"b\" x \"c\" | \"d\" x";
  ExpectMasksAgreeWithAccept({Kind::kEbnf, R"(root ::= x "b" x "c" x "b" x)" + x});
  ExpectMasksAgreeWithAccept({Kind::kEbnf, R"(root ::= root x "b" | x "c")" + x});
  ExpectMasksAgreeWithAccept({Kind::kRegex, "[ab]{140}c"}, 140);
}

TEST(JsonSchema, LengthsHoldWithinTokensThatOpenOrClose) {
  EXPECT_THAT(Allowed(*Compile({Kind::kJsonSchema, R"({"maxLength": 2})"})), ElementsAre('"'));
  const auto state = Compile({Kind::kJsonSchema, R"({"minLength": 3, "maxLength": 3})"});
  EXPECT_THAT(Allowed(*state), ElementsAre('"', kQuoteAbc));
  ASSERT_TRUE(Feed(*state, "\"a"));
  EXPECT_FALSE(state->Accept(kBQuote));
  ASSERT_TRUE(state->Accept('a'));
  EXPECT_FALSE(state->Accept(kAb));
  EXPECT_TRUE(state->Accept(kBQuote));
  EXPECT_TRUE(state->complete());
}

TEST(JsonSchema, AcceptsValidTextsAndNoOthers) {
  struct Case {
    std::string schema;
    std::vector<std::string> good, bad;
  };
  const std::vector<Case> cases = {
      {R"({"type": "object"})",
       {"{}", R"({"a":[1,{"b": null}], "c": -0.5e3})", "{\n  \"a\": \"\\ud83d\\ude00\"\n}"},
       {"[]", "{\n\n\"a\":1}", "{\"a\":  1}", R"({"a":01})", R"({"a":"\ud83d"})"}},
      {R"({"properties": {"z": {"const": 1}, "a": {"const": 2}, "m": {"const": 3}}, "required": ["a"]})",
       {R"({"a":2})", R"({"z":1,"a":2})", R"({"a":2,"m":3})", R"({"z":1,"a":2,"m":3})"},
       {"{}", R"({"z":1})", R"({"m":3})", R"({"z":1,"m":3})", R"({"a":2,})"}},
      {R"({"minLength": 2, "maxLength": 3})",
       {R"("é😀")", R"("\"\n\\")"},
       {R"("é")", R"("\n")", R"("abcd")", "\"a\tb\""}},
      {R"({"pattern": "\\S"})", {R"("a")", R"("  two words\n")", R"("\"")"}, {R"("")", R"(" \n")"}},
      {R"({"pattern": "^.+$"})", {R"("say \"hi\" \\ \t\u0001")"}, {R"("")", R"("a\n")"}},
      {R"({"pattern": "^\\D*$"})", {R"("é-語")"}, {R"("1")", R"("٣")"}},
      {R"({"pattern": "a.{9}b"})", {R"("xaa\"2345678by")"}, {R"("a12345678b")"}},
      {R"({"pattern": "^.{2,300}$"})",
       {"\"\\u0001\\\"" + std::string(298, 'x') + "\""},
       {"\"\\u0001\\\"" + std::string(299, 'x') + "\"", R"("\u0001")"}},
      {R"({"pattern": "\\.txt$", "maxLength": 200})",
       {"\"" + std::string(196, '.') + ".txt\""},
       {"\"" + std::string(197, '.') + ".txt\"", R"("a.txt ")"}},
      {R"({"pattern": "\\d", "minLength": 70})",
       {"\"" + std::string(69, 'x') + "1\""},
       {"\"" + std::string(68, 'x') + "1\"", "\"" + std::string(70, 'x') + "\""}},
      {R"({"anyOf": [{"pattern": "^.{1,2}$"}, {"pattern": "^\\d{5}$"}]})",
       {R"("ab")", R"("12345")"},
       {R"("123")"}},
      {R"({"pattern": "^https://"})", {R"("https://a.b")"}, {R"("http://a")"}},
      {R"({"pattern": "^[a-z]+$", "minLength": 2, "maxLength": 3})",
       {R"("ab")", R"("abc")"},
       {R"("a")", R"("abcd")"}},
      {R"({"format": "uri", "maxLength": 100})",
       {"\"http://a.bc/" + std::string(88, 'x') + "\""},
       {"\"http://a.bc/" + std::string(89, 'x') + "\"", R"("a")"}},
      {R"({"format": "hostname"})",
       {R"("db-1.example.org")"},
       {"\"" + std::string(64, 'x') + "\""}},
      {R"({"format": "date"})",
       {R"("2024-02-29")", R"("1999-12-31")"},
       {R"("2023-02-29")", R"("2024-04-31")"}},
      {R"({"type": "integer", "exclusiveMinimum": -2.5, "maximum": 10})",
       {"-2", "0", "10"},
       {"-3", "11", "1.5"}},
      {R"({"type": "integer", "multipleOf": 7})", {"0", "-14", "7007"}, {"1", "07", "-"}},
      {R"({"type": "number", "exclusiveMinimum": 0, "maximum": 1})",
       {"0.25", "1"},
       {"0", "0.0", "1.01"}},
      {R"({"prefixItems": [{"const": 1}, {"const": 2}], "items": {"const": 3}, "maxItems": 3})",
       {"[]", "[1]", "[1,2]", "[1, 2, 3]"},
       {"[2]", "[1,3]", "[1,2,3,3]"}},
      {R"({"$schema": "s", "$id": "i", "title": "t", "x-a": 1, "items": {"$ref": "#"}, "uniqueItems": false})",
       {"[[],[[]]]"},
       {"[1]"}},
      {R"({"multipleOf": 0.5, "minimum": 0})", {"0", "2.0", "1234.5"}, {"0.25", "-1"}},
      {R"x({"pattern": "(^a$)|(^(?=b)\\w\\b$)"})x", {R"("a")", R"("b")"}, {R"("ab")"}},
      {R"({"format": "date", "pattern": "^2"})", {R"("2024-01-01")"}, {R"("2")"}},
      {R"({"anyOf": [{"maxLength": 1}, {"minLength": 3}]})", {R"("a")", R"("abc")"}, {"1"}},
      {R"({"properties": {"a": {}}, "if": {"required": ["a"]}, "then": {"required": ["b"]}})",
       {R"({"a":1,"b":2})"},
       {R"({"c":1})"}},
      {R"({"properties": {"a": {}}, "minProperties": 2})", {R"({"a":1,"b":2})"}, {R"({"a":1})"}},
      {R"({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"type": "null"}}})", {"null"}, {"1"}},
  };
  for (const Case& c : cases) {
    const auto state = Compile({Kind::kJsonSchema, c.schema});
    for (const std::string& text : c.good) EXPECT_TRUE(Matches(*state, text)) << c.schema << text;
    for (const std::string& text : c.bad) EXPECT_FALSE(Matches(*state, text)) << c.schema << text;
  }
}

void ExpectRefusals(Kind kind, const std::string& field,
                    const std::vector<std::pair<std::string, std::string>>& cases) {
  const auto compiler = NewCompiler();
  testing::internal::CaptureStderr();
  for (const auto& [text, reason] : cases) {
    EXPECT_THAT(Submit(*compiler, {kind, text}).get().status(),
                StatusIs(absl::StatusCode::kInvalidArgument,
                         AllOf(StartsWith(field + ": "), HasSubstr(reason))))
        << text.substr(0, 200);
  }
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(JsonSchema, RefusesByName) {
  ExpectRefusals(
      Kind::kJsonSchema, "json_schema",
      {
          {"{", "not valid JSON"},
          {"3", "an object or a boolean"},
          {std::string(10000, '['), "nests deeper"},
          {std::string(300000, ' '), "the limit is 262144"},
          {R"({"properties": {"a": {"not": 1}}})", "not must be a schema (at #/properties/a)"},
          {R"({"type": "text"})", "type must be"},
          {R"({"$ref": "other.json"})", "none is fetched"},
          {R"({"$ref": "#/$defs/a"})", "points to nothing"},
      });
}

TEST(JsonSchema, RefusesTheUnsatisfiable) {
  ExpectRefusals(
      Kind::kJsonSchema, "json_schema",
      {
          {"false", "unsatisfiable: the schema is false"},
          {R"({"enum": []})", "no value of enum"},
          {R"({"format": "email", "maxLength": 5})", "maxLength leaves no room"},
          {R"({"not": {}})", "rules out every value"},
          {R"({"type": "string", "const": 1})", "no value of enum or const meets"},
          {R"({"minimum": 2, "maximum": 1})", "between minimum and maximum"},
          {R"({"exclusiveMinimum": 0, "maximum": 1e-9})", "no number of 6 decimals"},
          {R"({"type": "integer", "minimum": 0.2, "maximum": 0.8})", "no integer"},
          {R"({"multipleOf": 5, "minimum": 1, "maximum": 4})", "no multipleOf"},
          {R"({"minItems": 2, "maxItems": 1})", "minItems 2 exceeds maxItems 1"},
          {R"({"minLength": 2, "maxLength": 1})", "minLength 2 exceeds maxLength 1"},
          {R"({"items": false, "minItems": 1})", "minItems exceeds"},
          {R"({"required": ["a"], "additionalProperties": false})", "required property a"},
          {R"({"allOf": [{"type": "null"}, {"type": "string"}]})", "both the type"},
          {R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})", "recurses without end"},
          {R"({"$ref": "#"})", "recurses without end"},
      });
}

TEST(Regex, RefusesByName) {
  ExpectRefusals(Kind::kRegex, "regex",
                 {
                     {"(a", "unclosed ("},
                     {"a)", "unmatched )"},
                     {"[a", "unclosed ["},
                     {"[b-a]", "range"},
                     {"a**", "nothing to repeat"},
                     {"a{2,1}", "count"},
                     {"(a)\\1", "\\1 is not"},
                     {"\\bword", "\\b is not"},
                     {"a^b", "^ and $"},
                     {"(?i)a", "flags"},
                     {"a\\", "unfinished"},
                     {"\xff", "UTF-8"},
                     {std::string(1000, '('), "nested deeper"},
                 });
}

TEST(Ebnf, RefusesByName) {
  ExpectRefusals(Kind::kEbnf, "grammar",
                 {
                     {R"(start ::= "a")", "root"},
                     {"root ::= missing", "missing"},
                     {R"(root ::= "a)", "line 1"},
                     {"root ::= root", "unsatisfiable"},
                     {R"x(root ::= Regex("a(?=b)"))x", "Lookahead"},
                     {std::string("root ::= \"a\"\0b", 14), "NUL"},
                 });
}

std::string ToolTag(const std::string& schema) {
  return R"({"type": "structural_tag", "format": {"type": "triggered_tags",
      "triggers": ["<tool_call>"], "tags": [{"type": "tag", "begin": "<tool_call>", "end": "</tool_call>",
      "content": {"type": "json_schema", "json_schema": )" +
         schema + "}}]}}";
}

TEST(StructuralTag, EnforcesAndChecksItsSchemas) {
  const auto state =
      Compile({Kind::kStructuralTag, ToolTag(R"({"properties": {"pattern": {"maxLength": 2}}})")});
  EXPECT_TRUE(Matches(*state, "no call"));
  EXPECT_TRUE(Matches(*state, R"("a <tool_call>{"pattern": "ab"}</tool_call> "long")"));
  EXPECT_FALSE(Matches(*state, R"(<tool_call>{"pattern": "abc"}</tool_call>)"));
  ASSERT_TRUE(state->Accept(kToolCall));
  EXPECT_THAT(Allowed(*state), ElementsAre('{'));
  ExpectRefusals(Kind::kStructuralTag, "tools", {{ToolTag(R"({"contains": 1})"), "contains"}});
}

// The time of a compile follows its size, which no busy machine can change.
TEST(StructuralTag, GrowsInProportionToItsTools) {
  const XGrammarAdapter adapter(GrammarVocabulary::Of(SmallTokenizer(), kVocabSize, {kEnd}), 0,
                                std::make_shared<MemoryAccount>(SIZE_MAX));
  const auto compile = [&](int tools) {
    std::vector<std::string> tags;
    tags.reserve(tools);
    for (int i = 1000; i < 1000 + tools; ++i) {
      tags.push_back(absl::Substitute(
          R"({"type": "tag", "begin": "<$0>", "end": "</>", "content": {"tool": "$0", "json_schema":
              {"properties": {"a$0": {"type": "string"}, "b$0": {"type": "integer"}}}}})",
          i));
    }
    return Must(adapter.Compile(
        {Kind::kStructuralTag, absl::StrCat(R"({"format": {"type": "or", "elements": [)",
                                            absl::StrJoin(tags, ","), "]}}")}));
  };
  const std::string some = compile(64);
  const std::string many = compile(512);
  EXPECT_LT(many.size(), 9 * some.size());
  const XGrammarAdapter::Loaded loaded = Must(adapter.Load(many));
  EXPECT_LT(loaded.bytes, 9 * Must(adapter.Load(some)).bytes);
  EXPECT_TRUE(Matches(*loaded.start, R"(<1511>{"a1511": "", "b1511": 1}</>)"));
  EXPECT_FALSE(Matches(*loaded.start, R"(<1511>{"a1510": ""}</>)"));
}

TEST(JsonSchema, KeepsRoomForWhatAPatternStillNeeds) {
  const auto state = Compile({Kind::kJsonSchema, R"({"pattern": "xab", "maxLength": 80})"});
  ASSERT_TRUE(Feed(*state, "\"" + std::string(77, '-')));
  EXPECT_THAT(Allowed(*state), ElementsAre('x'));
  ASSERT_TRUE(state->Accept('x'));
  EXPECT_THAT(Allowed(*state), ElementsAre('a', kAb));
}

// How many times `byte` is accepted, each after a mask, before the state fails.
int CountUntilFailure(GrammarState& state, char byte) {
  for (int count = 0; count < 10'000; ++count) {
    const bool none_allowed = Allowed(state).empty();
    if (!state.status().ok()) {
      EXPECT_TRUE(none_allowed);
      return count;
    }
    EXPECT_TRUE(state.Accept(byte));
  }
  return -1;
}

TEST(GrammarState, AnAmbiguousGrammarFailsAtTheSameTokenWhateverIsCached) {
  // It shows what it is only after the compiler's trial, which tries 16 tokens.
  std::string text = "root ::= \"a\"{20} s0\n";
  for (int rule = 0; rule < 6; ++rule) {
    absl::StrAppendFormat(&text, "s%d ::= [a-z]", rule);
    for (int pair = 0; pair < 36; ++pair) {
      absl::StrAppendFormat(&text, " | s%d s%d", pair / 6, pair % 6);
    }
    text += "\n";
  }
  const auto state = Compile({Kind::kEbnf, text});
  const auto again = state->Clone();
  const int count = CountUntilFailure(*state, 'a');
  EXPECT_GT(count, 20);
  EXPECT_THAT(state->status(),
              StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr("too ambiguous")));
  EXPECT_FALSE(state->Accept(kEnd));
  EXPECT_EQ(CountUntilFailure(*again, 'a'), count);
}

TEST(GrammarState, ALongOutputOfAPlainGrammarPassesNoLimit) {
  const auto state = Compile({Kind::kJsonSchema, R"({"pattern": "\\S"})"});
  ASSERT_TRUE(state->Accept('"'));
  EXPECT_EQ(CountUntilFailure(*state, 'a'), -1);
}

TEST(GrammarCompiler, SharesNothingBetweenTenants) {
  const auto compiler = NewCompiler();
  const GrammarSpec secret = {Kind::kRegex, "secret"};
  ASSERT_TRUE(Submit(*compiler, secret, "alice").get().ok());
  EXPECT_TRUE(Ready(Submit(*compiler, secret, "alice")));
  // An answer from the cache comes on the calling thread.
  std::promise<std::thread::id> answered_on;
  compiler->Compile(secret, "bob",
                    [&](const Result&) { answered_on.set_value(std::this_thread::get_id()); });
  EXPECT_NE(answered_on.get_future().get(), std::this_thread::get_id());
}

TEST(GrammarCompiler, OneTenantsSlowGrammarsLeaveRoomForAnothers) {
  const auto compiler = NewCompiler();
  std::future<Result> last;
  for (int i = 0; i < 300; ++i) {
    last = Submit(*compiler, {Kind::kEbnf, Pathological().text + std::string(i, '\n')}, "alice");
  }
  EXPECT_THAT(last.get().status(), StatusIs(absl::StatusCode::kResourceExhausted));
  EXPECT_TRUE(Submit(*compiler, {Kind::kRegex, "a"}, "bob").get().ok());
}

TEST(GrammarCompiler, BlamesTheMachineIfTheWallTimePasses) {
  EXPECT_THAT(Submit(*NewCompiler({.wall_time = 50ms}), Pathological()).get().status(),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("try again later")));
}

TEST(GrammarCompiler, CountsLongOutputsAgainstItsMemory) {
  const auto account = std::make_shared<MemoryAccount>(1 << 20);
  const XGrammarAdapter adapter(GrammarVocabulary::Of(SmallTokenizer(), kVocabSize, {kEnd}), 0,
                                account);
  const auto start = Must(adapter.Load(Must(adapter.Compile({Kind::kRegex, "a*"})))).start;
  auto state = start->Clone();
  EXPECT_FALSE(Feed(*state, std::string(1 << 20, 'a')));
  EXPECT_THAT(state->status(), StatusIs(absl::StatusCode::kResourceExhausted));
  EXPECT_TRUE(Matches(*start, "aaa"));
  state.reset();
  EXPECT_FALSE(account->overdrawn());
}

TEST(GrammarCompiler, SharesAndCachesEqualSpecs) {
  const auto compiler = NewCompiler();
  std::vector<std::future<Result>> futures(1000);  // Far more than the queue holds.
  for (auto& future : futures) future = Submit(*compiler, {Kind::kRegex, "a"});
  for (auto& future : futures) {
    const Result state = future.get();
    ASSERT_TRUE(state.ok() && (*state)->Accept('a'));
  }
  EXPECT_TRUE(Ready(Submit(*compiler, {Kind::kRegex, "a"})));
}

TEST(GrammarCompiler, RefusesWhatOverrunsTheTimeLimit) {
  EXPECT_THAT(Submit(*NewCompiler({.cpu_time = 100ms}), Pathological()).get().status(),
              StatusIs(absl::StatusCode::kInvalidArgument,
                       StartsWith("grammar: compiling took more than 100 ms of processor time")));
}

TEST(GrammarCompiler, SlowGrammarHoldsUpNeitherOthersNorShutdown) {
  auto compiler = NewCompiler();
  std::future<Result> slow = Submit(*compiler, Pathological());
  EXPECT_TRUE(Submit(*compiler, {Kind::kRegex, "a"}).get().ok());
  EXPECT_FALSE(Ready(slow));
  compiler.reset();
  ASSERT_TRUE(Ready(slow));
  EXPECT_THAT(slow.get().status(), StatusIs(absl::StatusCode::kCancelled));
}

TEST(GrammarCompiler, BoundsItsQueue) {
  const auto compiler = NewCompiler();
  std::future<Result> last;
  for (int i = 0; i < 300; ++i)
    last = Submit(*compiler, {Kind::kEbnf, Pathological().text + std::string(i, '\n')});
  EXPECT_THAT(last.get().status(), StatusIs(absl::StatusCode::kResourceExhausted));
}

// The children that the main thread of a process has started.
std::vector<pid_t> ChildrenOf(pid_t parent) {
  std::ifstream list(absl::StrFormat("/proc/%d/task/%d/children", parent, parent));
  return {std::istream_iterator<pid_t>(list), {}};
}

TEST(CompileServer, IsStartedOnceAndAgainAfterItIsKilled) {
  int starts = 0;
  CompileServer server([&] {
    ++starts;
    return GrammarVocabulary::Of(SmallTokenizer(), kVocabSize, {kEnd});
  });
  const ChildLimits limits = {5min, 10min, 1 << 30, 1 << 20};
  ASSERT_TRUE(server.Start().ok());
  const std::vector<pid_t> servers = ChildrenOf(getpid());
  ASSERT_EQ(servers.size(), 1);
  auto slow =
      std::async(std::launch::async, [&] { return server.Compile(Pathological(), limits); });
  while (ChildrenOf(servers[0]).empty()) std::this_thread::sleep_for(1ms);
  const std::string compiled = Must(server.Compile({Kind::kRegex, "a"}, limits));
  EXPECT_EQ(starts, 1);

  kill(servers[0], SIGKILL);
  EXPECT_THAT(slow.get().status(), StatusIs(absl::StatusCode::kUnavailable));
  siginfo_t ignored;
  waitid(P_PID, servers[0], &ignored, WEXITED | WNOWAIT);
  EXPECT_EQ(Must(server.Compile({Kind::kRegex, "a"}, limits)), compiled);
  EXPECT_EQ(starts, 2);
  server.Stop();
  EXPECT_THAT(ChildrenOf(getpid()), IsEmpty());
  EXPECT_THAT(server.Compile({Kind::kRegex, "a"}, limits).status(),
              StatusIs(absl::StatusCode::kCancelled));
}

TEST(RunInChild, SurvivesWhatTheChildDoes) {
  using Output = absl::StatusOr<std::string>;
  const auto run = [](const std::function<Output()>& work) {
    return RunInChild(
        work,
        {.cpu_time = 1min, .wall_time = 1min, .memory_bytes = 256 << 20, .result_bytes = 1 << 20});
  };
  const std::string large(1 << 20, 'x');
  EXPECT_TRUE(run([&] { return Output(large); }).value_or("") == large);
  EXPECT_THAT(run([] { return absl::NotFoundError("gone"); }).status(),
              StatusIs(absl::StatusCode::kNotFound, "gone"));
  const auto exhausted = [](const char* why) {
    return StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr(why));
  };
  EXPECT_THAT(run([&] { return large + "x"; }).status(),
              StatusIs(absl::StatusCode::kOutOfRange, HasSubstr("result of more than 1 MiB")));
  EXPECT_THAT(run([] { return std::string(1 << 30, 'x'); }).status(),
              exhausted("256 MiB of memory"));
  EXPECT_THAT(run([] { return std::to_string(std::raise(SIGSEGV)); }).status(),
              exhausted("crashed"));
}

TEST(RunInChild, DoesNotCountTheTimeThatTheChildWaits) {
  const auto wait = [] {
    std::this_thread::sleep_for(700ms);
    return std::string("done");
  };
  const ChildLimits limits = {500ms, 1min, 256 << 20, 1 << 20};
  EXPECT_EQ(RunInChild(wait, limits).value_or(""), "done");
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  tandem::RunIfCompileServer(argc, argv);
  testing::InitGoogleMock(&argc, argv);
  return RUN_ALL_TESTS();
}
