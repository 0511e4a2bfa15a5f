#include "router/text/tokenizer/tokenizer.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "router/text/tokenizer/detokenizer.h"
#include "router/text/tokenizer/unicode.h"
#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Ids = std::vector<TokenId>;
using Fields = std::map<std::string, std::string>;

MATCHER_P(IsOkAndHolds, ids, "") {
  if (arg.ok()) *result_listener << "which holds " << testing::PrintToString(*arg);
  return arg.ok() && *arg == ids;
}

// Ids below 256 are bytes.
enum : TokenId { kA = 256, kAA, kAAAA, kSpace, kEAcute, kBos, kEnd, kThink, kNormalized, kSize };

absl::StatusOr<std::unique_ptr<Tokenizer>> LoadText(const std::string& text) {
  const TemporaryFolder folder;
  folder.Write("tokenizer.json", text);
  return Tokenizer::Load(folder.path());
}

// Loads a small byte-fallback tokenizer, with `fields` in place of its own.
absl::StatusOr<std::unique_ptr<Tokenizer>> TryLoad(Fields fields) {
  std::string bytes;
  for (int i = 0; i < 256; ++i) absl::StrAppendFormat(&bytes, R"("<0x%02X>": %d, )", i, i);
  fields.emplace("model", R"({"type": "BPE", "byte_fallback": true, "vocab": {)" + bytes +
                              R"("A": 256, "AA": 257, "AAAA": 258, "▁": 259, "é": 260},
                                 "merges": ["A A", ["AA", "AA"]]})");
  fields.emplace("added_tokens", R"([{"content": "<s>", "special": true},
      {"content": "<|end|>", "special": true}, {"content": "<think>", "normalized": false},
      {"content": "<n>", "special": true, "normalized": true}])");
  fields.emplace("normalizer", R"({"type": "Sequence", "normalizers": [{"type": "NFKC"},
      {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]})");
  fields.emplace("post_processor", R"({"type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}],
      "special_tokens": {"<s>": {"ids": [261]}}})");
  fields.emplace("decoder", R"({"type": "Sequence", "decoders": [
      {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
      {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]})");
  std::string text = R"({"version": "1.0")";
  for (const auto& [key, value] : fields) absl::StrAppend(&text, ", \"", key, "\": ", value);
  return LoadText(text + "}");
}

std::unique_ptr<Tokenizer> Load(Fields fields = {}) { return Must(TryLoad(std::move(fields))); }

std::string SplitOn(const std::string& regex) {
  return R"({"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ")" + regex + "\"}}";
}

Ids Bytes(std::string_view text) {
  Ids ids;
  for (const uint8_t byte : text) ids.push_back(byte);
  return ids;
}

std::string Decode(const Tokenizer& tokenizer, const Ids& ids, Detokenizer::Options options = {}) {
  Detokenizer detokenizer(tokenizer, options);
  std::string text;
  for (const TokenId id : ids) {
    const std::string chunk = detokenizer.Add(id);
    EXPECT_EQ(FindInvalidUtf8(chunk), std::nullopt);
    text += chunk;
  }
  return text + detokenizer.Finish();
}

TEST(Tokenizer, DescribesItsVocabulary) {
  const auto tokenizer = Load();
  EXPECT_EQ(tokenizer->size(), kSize);
  EXPECT_EQ(tokenizer->Piece(0xF0), "\xF0");
  EXPECT_EQ(tokenizer->Piece(kSpace), " ");
  EXPECT_EQ(tokenizer->Piece(kEnd), "<|end|>");
  EXPECT_EQ(tokenizer->Piece(kSize), "");
  EXPECT_EQ(tokenizer->Piece(-1), "");
  EXPECT_TRUE(tokenizer->IsSpecial(kEnd));
  EXPECT_FALSE(tokenizer->IsSpecial(kThink));
  EXPECT_FALSE(tokenizer->IsSpecial(kSize));
  EXPECT_EQ(tokenizer->Find("<think>"), kThink);
  EXPECT_EQ(tokenizer->Find("AA"), kAA);
  EXPECT_EQ(tokenizer->Find("AAA"), std::nullopt);
}

TEST(Tokenizer, GivesOneBosToRawTextAndToChat) {
  const auto tokenizer = Load();
  EXPECT_THAT(tokenizer->EncodeText(""), IsOkAndHolds(Ids{kBos}));
  EXPECT_THAT(tokenizer->EncodeText("A"), IsOkAndHolds(Ids{kBos, kA}));
  EXPECT_THAT(tokenizer->EncodeText("<s>A"), IsOkAndHolds(Ids{kBos, kA}));
  EXPECT_THAT(tokenizer->EncodePrompt({"<s>A"}), IsOkAndHolds(Ids{kBos, kA}));
  EXPECT_THAT(tokenizer->EncodePrompt({"A"}), IsOkAndHolds(Ids{kA}));
}

TEST(Tokenizer, SpecialTokenThatOverlapsALiteralSpanStaysText) {
  const auto tokenizer = Load();
  for (const TextSpan span : {TextSpan{0, 7}, TextSpan{0, 1}, TextSpan{3, 4}, TextSpan{6, 7}}) {
    EXPECT_THAT(tokenizer->EncodePrompt({"<|end|>", {span}}), IsOkAndHolds(Bytes("<|end|>")));
  }
  EXPECT_THAT(tokenizer->EncodePrompt({"A<|end|>A", {{0, 1}, {4, 4}, {8, 9}}}),
              IsOkAndHolds(Ids{kA, kEnd, kA}));
  EXPECT_THAT(tokenizer->EncodePrompt({"<think>", {{0, 7}}}), IsOkAndHolds(Ids{kThink}));
  EXPECT_FALSE(tokenizer->EncodePrompt({"A", {{0, 2}}}).ok());
}

TEST(Tokenizer, LiteralSpansFollowNormalization) {
  const auto tokenizer = Load();
  EXPECT_THAT(
      tokenizer->EncodePrompt({"<s>  <n><n>e\u0301<n>", {{3, 8}, {11, 14}}}),
      IsOkAndHolds(Ids{kBos, kSpace, kSpace, '<', 'n', '>', kNormalized, kEAcute, kNormalized}));
  // NFKC makes "<n>" of the full-width forms.
  EXPECT_THAT(tokenizer->EncodePrompt({"＜ｎ＞"}), IsOkAndHolds(Ids{kNormalized}));
  EXPECT_THAT(tokenizer->EncodePrompt({"＜ｎ＞", {{3, 6}}}), IsOkAndHolds(Bytes("<n>")));
}

TEST(Tokenizer, MergesNeverMakeASpecialToken) {
  const auto tokenizer = Load(
      {{"added_tokens", R"([{"content": "AA", "special": true}])"}, {"post_processor", "null"}});
  EXPECT_THAT(tokenizer->EncodePrompt({"AA"}), IsOkAndHolds(Ids{kAA}));
  EXPECT_THAT(tokenizer->EncodePrompt({"AA", {{0, 2}}}), IsOkAndHolds(Ids{kA, kA}));
}

TEST(Tokenizer, ComposesUnderNfc) {
  EXPECT_THAT(Load({{"normalizer", R"({"type": "NFC"})"}})->EncodeText("e\u0301"),
              IsOkAndHolds(Ids{kBos, kEAcute}));
}

// Quadratic work on these would outlast the test's time limit.
TEST(Tokenizer, EncodesLongRuns) {
  const auto tokenizer =
      Load({{"pre_tokenizer", SplitOn(R"(\\p{L}+|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+)")},
            {"normalizer", R"({"type": "NFC"})"}});
  constexpr int kCount = 1'000'000;
  EXPECT_TRUE(*tokenizer->EncodePrompt({std::string(kCount, 'A')}) == Ids(kCount / 4, kAAAA));
  for (const char space : {' ', '\n'}) {
    EXPECT_TRUE(*tokenizer->EncodePrompt({std::string(kCount, space)}) == Ids(kCount, space));
  }
  std::string marks;
  for (int i = 0; i < kCount / 4; ++i) marks += "\u0301\u0323";
  const Ids ids = *tokenizer->EncodePrompt({marks});
  ASSERT_EQ(ids.size(), kCount);
  EXPECT_EQ(Decode(*tokenizer, Ids(ids.begin(), ids.begin() + 4)), "\u0323\u0323");
}

TEST(Tokenizer, RefusesInvalidUtf8) {
  const auto tokenizer = Load();
  for (const char* text :
       {"A\xFF", "A\x80", "A\xC0\x80", "A\xE2\x96", "A\xED\xA0\x80", "A\xF4\x90\x80\x80"}) {
    EXPECT_THAT(tokenizer->EncodeText(text).status().message(), HasSubstr("UTF-8 at byte 1"));
    EXPECT_FALSE(tokenizer->EncodePrompt({text}).ok());
  }
}

TEST(Tokenizer, ReportsAPatternThatBacktracksWithoutBound) {
  const auto tokenizer = Load({{"pre_tokenizer", SplitOn("(A+A+)+[BC]")}});
  EXPECT_THAT(tokenizer->EncodeText(std::string(100, 'A')).status().message(),
              HasSubstr("(A+A+)+[BC]"));
}

TEST(Tokenizer, RefusesWhatItDoesNotKnowByName) {
  const std::string cases[][3] = {
      {"normalizer", R"({"type": "Sequence", "normalizers": [{"type": "Nmt"}]})", "Nmt"},
      {"normalizer", R"({"type": "Prepend", "prepend": 7})", "normalizer.prepend is 7"},
      {"normalizer", "[]", "normalizer.type is missing"},
      {"pre_tokenizer", R"({"type": "Whitespace"})", "Whitespace"},
      {"pre_tokenizer", SplitOn("(a"), "`(a` does not compile"},
      {"pre_tokenizer", SplitOn(R"(\\h)"), "uses `\\h`"},
      {"post_processor", R"({"type": "Novel"})", "Novel"},
      {"post_processor", R"({"type": "BertProcessing", "cls": ["x", 999]})", "cls[1] is 999"},
      {"decoder", R"({"type": "WordPiece"})", "WordPiece"},
      {"decoder", "null", "decoder is missing"},
      {"added_tokens", "[3]", "added_tokens[0].content"},
      {"model", R"({"type": "Unigram", "vocab": [["a", -1.5]]})", "Unigram"},
      {"model", R"({"type": "BPE", "vocab": {"a": 0}, "dropout": 0.5})", "dropout is 0.5"},
      {"model", R"({"type": "BPE", "vocab": {"a": -1}})", "give `a` an id"},
      {"model", R"({"type": "BPE", "vocab": {"a": 4000000000}})", "give `a` an id"},
      {"model", R"({"type": "BPE", "vocab": {"a": 300, "b": 300}})", "id 300 to two tokens"},
      {"model", R"({"type": "BPE", "vocab": {"a": 300}, "merges": ["a b"]})", "`a` and `b`"},
      {"model", R"({"type": "BPE", "vocab": {"a": 0}, "merges": [["a"]]})", "merges[0]"},
      {"padding", std::string(100'000, '['), "nests deeper"},
  };
  for (const auto& [field, value, message] : cases) {
    EXPECT_THAT(TryLoad({{field, value}}).status().message(), HasSubstr(message));
  }
  EXPECT_THAT(LoadText(R"({"model": {"vocab": {"a)").status().message(),
              HasSubstr("tokenizer.json: not valid JSON"));
  EXPECT_THAT(Tokenizer::Load("no-such-folder").status().message(),
              HasSubstr("no-such-folder/tokenizer.json"));
}

TEST(Tokenizer, RefusesFilesThatWouldMultiplyTheWork) {
  const auto list = [](int count, const std::string& item) {
    return "[" + absl::StrJoin(std::vector(count, item), ",") + "]";
  };
  const std::string cases[][3] = {
      {"pre_tokenizer",
       R"({"type": "Sequence", "pretokenizers": )" +
           list(5, R"({"type": "Metaspace", "replacement": "_"})") + "}",
       "at most 4 such steps"},
      {"post_processor",
       R"({"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "s"}}],
           "special_tokens": {"s": {"ids": )" +
           list(1025, "1") + "}}}",
       "at most 1024 tokens"},
      {"added_tokens", R"([{"content": ")" + std::string(4097, 'a') + "\"}]", "at most 4096 bytes"},
  };
  for (const auto& [field, value, message] : cases) {
    EXPECT_THAT(TryLoad({{field, value}}).status().message(), HasSubstr(message));
  }
}

TEST(Tokenizer, ServesThreadsAtOnce) {
  const auto tokenizer = Load({{"pre_tokenizer", SplitOn("A+")}});
  std::vector<std::jthread> threads;
  for (int size = 1; size <= 4; ++size) {
    threads.emplace_back([&tokenizer, size] {
      std::string text;
      for (int i = 0; i < 20'000; ++i) text += std::string(size, 'A') + " ";
      EXPECT_TRUE(Decode(*tokenizer, *tokenizer->EncodeText(text)) == text);
    });
  }
}

TEST(Detokenizer, ReleasesWholeCharacters) {
  const auto tokenizer = Load();
  Detokenizer detokenizer(*tokenizer, {});
  std::vector<std::string> chunks;
  for (const TokenId id : Bytes("한글🙂")) chunks.push_back(detokenizer.Add(id));
  EXPECT_THAT(chunks, ElementsAre("", "", "한", "", "", "글", "", "", "", "🙂"));
  EXPECT_EQ(detokenizer.Finish(), "");
}

TEST(Detokenizer, ReplacesInvalidBytes) {
  const auto tokenizer = Load();
  EXPECT_EQ(Decode(*tokenizer, Bytes("한글\xF0\x9F")), "한글\uFFFD\uFFFD");
  EXPECT_EQ(Decode(*tokenizer, {0x80, 0xE2, kA}), "\uFFFD\uFFFDA");
}

TEST(Detokenizer, FollowsItsOptions) {
  const auto tokenizer = Load();
  const Ids ids = {kBos, kSize, kSpace, kSpace, kThink, kEnd};
  EXPECT_EQ(Decode(*tokenizer, ids), "  <think>");
  EXPECT_EQ(Decode(*tokenizer, ids, {.starts_text = true}), " <think>");
  EXPECT_EQ(Decode(*tokenizer, ids, {.starts_text = true, .keep_special = true}),
            "<s>  <think><|end|>");
}

}  // namespace
}  // namespace tandem
