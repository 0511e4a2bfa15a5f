#include "router/api/openai/request_reader.h"

#include <gmock/gmock.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/util/message_differencer.h>

#include <string>
#include <string_view>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "router/api/http/status_code.h"
#include "router/api/openai/errors.h"

namespace tandem {
namespace {

using testing::HasSubstr;
using testing::StartsWith;

constexpr int64_t kNow = 1000;
constexpr uint64_t kRandomSeed = 77;

constexpr RequestDefaults kDefaults = {.unix_time = kNow, .seed = kRandomSeed};

// `members` may repeat the prompt or the messages, and then replaces them.
absl::StatusOr<CompletionRequest> Text(std::string_view members) {
  return ReadTextRequest(absl::StrCat(R"({"prompt": "a", )", members, "}"), kDefaults);
}
absl::StatusOr<CompletionRequest> Chat(std::string_view members) {
  return ReadChatRequest(absl::StrCat(R"({"messages": [], )", members, "}"), kDefaults);
}

v1::GenerateRequest Merged(const absl::StatusOr<CompletionRequest>& request, int index) {
  v1::GenerateRequest merged = request.value().prompts.at(index);
  merged.MergeFrom(request->settings);
  return merged;
}
v1::GenerateRequest First(const absl::StatusOr<CompletionRequest>& request) {
  return Merged(request, 0);
}

template <class Message>
void ExpectProto(const Message& actual, const std::string& text) {
  Message expected;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &expected));
  EXPECT_TRUE(google::protobuf::util::MessageDifferencer::Equals(actual, expected))
      << actual.DebugString() << "\nis not\n"
      << text;
}

TEST(RequestReaderTest, LeavesUnsetWhatIsAbsentNullOrUnknown) {
  ExpectProto(First(ReadTextRequest("\xEF\xBB\xBF"
                                    R"({"prompt": "a", "temperature": null,
      "stop": null, "logprobs": null, "user": "me", "novel": [1], "suffix": "", "best_of": 1,
      "mirostat": 0, "mirostat_tau": 5, "grammar": "", "response_format": {"type": "text"}})",
                                    kDefaults)),
              "text: 'a' sampling { seed: 77 } stopping { max_tokens: 16 }");
  ExpectProto(First(Chat(R"("tools": [], "tool_choice": "none", "parallel_tool_calls": false,
                            "modalities": ["text"], "logprobs": false, "top_logprobs": 0)")),
              "chat { unix_time: 1000 } sampling { seed: 77 } stopping {}");
}

TEST(RequestReaderTest, ReadsEverySetting) {
  ExpectProto(First(Text(R"("model": "m", "temperature": 0, "top_k": 40.0, "top_p": 0.9,
      "min_p": 0.05, "seed": 0, "repeat_penalty": 1.1, "repeat_last_n": -1, "mirostat": 2,
      "frequency_penalty": 0.5, "presence_penalty": -0.5, "logit_bias": {"7": -100, "8": null},
      "mirostat_tau": 3, "mirostat_eta": 0.2, "checkpoint_defaults": false, "max_tokens": 0,
      "stop": ["x", "y"], "stop_token_ids": [9], "ignore_eos": true, "regex": "a+",
      "logprobs": 0, "resume_tokens": [1, 2], "speculate": false, "fingerprint": "f")")),
              R"(model: 'm' text: 'a'
      sampling { temperature: 0 top_k: 40 top_p: 0.9 min_p: 0.05 seed: 0 repeat_penalty: 1.1
                 repeat_last_n: -1 frequency_penalty: 0.5 presence_penalty: -0.5
                 logit_bias { key: 7 value: -100 } mirostat { tau: 3 eta: 0.2 }
                 checkpoint_defaults: false }
      stopping { max_tokens: 0 stop_strings: ['x', 'y'] stop_tokens: 9 ignore_eos: true }
      constraint { regex: 'a+' } logprobs {} resume_tokens: [1, 2] speculate: false
      fingerprint: 'f')");
}

TEST(RequestReaderTest, TakesOtherServersSpellings) {
  ExpectProto(First(Text(R"("top_k": -1, "repetition_penalty": 1.5, "seed": -2)")).sampling(),
              "top_k: 0 repeat_penalty: 1.5 penalize_prompt: true seed: 18446744073709551614");
  EXPECT_EQ(First(Text(R"("seed": -1)")).sampling().seed(), kRandomSeed);
  EXPECT_EQ(First(Text(R"("seed": -1.0)")).sampling().seed(), kRandomSeed);
  EXPECT_EQ(First(Text(R"("seed": 18446744073709551615)")).sampling().seed(), UINT64_MAX);
  EXPECT_EQ(First(Text(R"("seed": 9223372036854775813)")).sampling().seed(), (1ULL << 63) + 5);
  ExpectProto(First(Chat(R"("max_completion_tokens": 3, "max_tokens": 9, "stop": "x")")).stopping(),
              "max_tokens: 3 stop_strings: 'x'");
}

TEST(RequestReaderTest, ReadsTheSettingsOfOtherServers) {
  ExpectProto(First(Chat(R"("min_tokens": 2, "bad_words": ["x"], "allowed_token_ids": [4],
      "add_generation_prompt": false, "add_special_tokens": true, "skip_special_tokens": false,
      "include_stop_str_in_output": true, "truncate_prompt_tokens": -1, "n_predict": 9,
      "enable_thinking": false, "chat_template_kwargs": {"a": 1})")),
              R"(chat { add_generation_prompt: false unix_time: 1000
                        template_args_json: '{"a":1,"enable_thinking":false}' }
      sampling { seed: 77 bad_words: 'x' allowed_token_ids: 4 }
      stopping { max_tokens: 9 min_tokens: 2 include_stop_string: true }
      add_special_tokens: true keep_special_tokens: true truncate_prompt_tokens: -1)");
  ExpectProto(First(Text(R"("n_predict": -1, "no_stop_trim": true)")).stopping(),
              "include_stop_string: true");
}

TEST(RequestReaderTest, InventsNeitherSeedNorTimeForAResumedRequest) {
  ExpectProto(First(Chat(R"("resume_tokens": [1])")),
              "chat {} sampling {} stopping {} resume_tokens: 1");
}

TEST(RequestReaderTest, ReadsEachFormOfPrompt) {
  ExpectProto(First(Text(R"("prompt": [1, 2.0])")).tokens(), "ids: [1, 2]");
  const auto batch = Text(R"("prompt": ["x", [3]], "echo": true, "logprobs": 2)");
  ASSERT_EQ(batch.value().prompts.size(), 2);
  EXPECT_EQ(First(batch).text(), "x");
  ExpectProto(Merged(batch, 1),
              R"(tokens { ids: 3 } sampling { seed: 77 } stopping { max_tokens: 16 }
                           logprobs { top: 2 prompt: true })");
}

TEST(RequestReaderTest, ReadsAConversation) {
  ExpectProto(First(Chat(R"("messages": [
        {"role": "developer", "content": [{"type": "text", "text": "a"},
                                          {"type": "text", "text": "b"}]},
        {"role": "user", "content": "q", "name": "ann"},
        {"role": "assistant", "content": null, "reasoning_content": "hm", "tool_calls": [
          {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{\"n\": 7}"}},
          {"id": "c2", "function": {"name": "g", "arguments": {"z": 1, "a": 2}}}]},
        {"role": "tool", "tool_call_id": "c1", "content": "8"}],
      "chat_template_kwargs": {"enable_thinking": false}, "continue_final_message": true,
      "unix_time": 5, "tools": [{"z": "it's <é> & more", "a": 1.0}], "parallel_tool_calls": false,
      "tool_choice": {"type": "function", "function": {"name": "f"}})"))
                  .chat(),
              R"(messages { role: 'developer' content: 'a\nb' }
      messages { role: 'user' content: 'q' name: 'ann' }
      messages { role: 'assistant' reasoning: 'hm'
                 tool_calls { id: 'c1' name: 'f' arguments_json: '{"n": 7}' }
                 tool_calls { index: 1 id: 'c2' name: 'g' arguments_json: '{"z":1,"a":2}' } }
      messages { role: 'tool' tool_call_id: 'c1' content: '8' }
      template_args_json: '{"enable_thinking":false}' continue_final_message: true unix_time: 5
      tools_json: '[{"z":"it\'s <é> & more","a":1.0}]'
      tool_choice { mode: TOOL_MODE_REQUIRED name: 'f' single_call: true })");
  ExpectProto(First(Chat(R"("tools": [{}], "tool_choice": "none")")).chat().tool_choice(),
              "mode: TOOL_MODE_NONE");
}

TEST(RequestReaderTest, ReadsEachConstraint) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("response_format": {"type": "json_object"})",
       R"(json_schema: '{"type":"object","additionalProperties":true}')"},
      {R"("response_format": {"type": "json_schema", "json_schema": {"schema": {"z":1,"a":2}}})",
       R"(json_schema: '{"z":1,"a":2}')"},
      {R"("json_schema": "{\"a\": 1}")", R"(json_schema: '{"a": 1}')"},
      {R"("guided_json": {"a": 1})", R"(json_schema: '{"a":1}')"},
      {R"("guided_regex": "a+", "guided_decoding_backend": "auto")", "regex: 'a+'"},
      {R"("guided_choice": ["a.b", "é|", ""])", R"(regex: 'a\\.b|é\\||')"},
      {R"("guided_grammar": "g")", "grammar: 'g'"},
      {R"("ebnf": "g")", "grammar: 'g'"},
      {R"("structured_outputs": {"json": "{}", "regex": null, "disable_any_whitespace": false})",
       "json_schema: '{}'"},
      {R"("structured_outputs": {"choice": ["a"]})", "regex: 'a'"},
      {R"("structured_outputs": {"json_object": true})",
       R"(json_schema: '{"type":"object","additionalProperties":true}')"},
      {R"("json_schema": {})", "json_schema: '{}'"},
      {R"("grammar": "root ::= x")", "grammar: 'root ::= x'"}};
  for (const auto& [members, constraint] : cases) {
    ExpectProto(First(Chat(members)).constraint(), constraint);
  }
}

TEST(RequestReaderTest, ReadsABiasForEveryTokenOfALargeVocabulary) {
  std::string members = R"("logit_bias": {"0": 5)";
  for (int token = 0; token < 150'000; ++token) absl::StrAppend(&members, ",\"", token, "\":1");
  const v1::GenerateRequest request = First(Text(members + "}"));
  EXPECT_EQ(request.sampling().logit_bias_size(), 150'000);
  EXPECT_EQ(request.sampling().logit_bias().at(0), 1);
}

void ExpectRefused(const absl::StatusOr<CompletionRequest>& request, std::string_view field) {
  EXPECT_THAT(request.status().message(), StartsWith(absl::StrCat(field, " ")));
  const HttpReply reply = OpenAiError(HttpStatusOf(request.status()), request.status());
  EXPECT_EQ(reply.status, 400) << field;
  EXPECT_THAT(reply.body, HasSubstr(absl::StrCat(R"("param":")", field, "\"")));
}

TEST(RequestReaderTest, NamesTheFieldThatItRefuses) {
  const std::pair<const char*, const char*> text_cases[] = {
      {R"("prompt": null)", "prompt"},
      {R"("prompt": 5)", "prompt"},
      {R"("prompt": [1, -2])", "prompt[1]"},
      {R"("prompt": [[1], [2, null]])", "prompt[1][1]"},
      {R"("temperature": "hot")", "temperature"},
      {R"("temperature": 1e39)", "temperature"},
      {R"("top_k": -2)", "top_k"},
      {R"("max_tokens": -2)", "max_tokens"},
      {R"("reasoning_effort": "low")", "reasoning_effort"},
      {R"("max_tokens": 1.5)", "max_tokens"},
      {R"("max_tokens": 4294967296)", "max_tokens"},
      {R"("max_tokens": 18446744073709551615)", "max_tokens"},
      {R"("seed": 18446744073709551616)", "seed"},
      {R"("n": 0)", "n"},
      {R"("n": 129)", "n"},
      {R"("stream": 1)", "stream"},
      {R"("stream_options": true)", "stream_options"},
      {R"("stop": ["a", 1])", "stop[1]"},
      {R"("logit_bias": {"the": 1})", "logit_bias.the"},
      {R"("logit_bias": [[1, 2]])", "logit_bias"},
      {R"("mirostat": 1)", "mirostat"},
      {R"("repeat_penalty": 1, "repetition_penalty": 1)", "repetition_penalty"},
      {R"("regex": "a", "grammar": "b")", "grammar"},
      {R"("response_format": {"type": "xml"})", "response_format.type"},
      {R"("response_format": {"type": "json_schema"})", "response_format.json_schema.schema"},
      {R"("resume_tokens": [1], "n": 2)", "resume_tokens"},
      {R"("best_of": 3, "n": 2)", "best_of"},
      {R"("guided_choice": [])", "guided_choice"},
      {R"("guided_json": {}, "guided_regex": "a")", "guided_regex"},
      {R"("structured_outputs": {"regexp": "a"})", "structured_outputs.regexp"},
      {R"("structured_outputs": {"json": {}, "disable_any_whitespace": true})",
       "structured_outputs.disable_any_whitespace"},
      {R"("allowed_token_ids": [])", "allowed_token_ids"},
      {R"("bad_words": "a")", "bad_words"},
      {R"("truncate_prompt_tokens": 3, "echo": true)", "truncate_prompt_tokens"},
      {R"("web_search_options": {})", "web_search_options"},
      {R"("suffix": "end")", "suffix"}};
  for (const auto& [members, field] : text_cases) ExpectRefused(Text(members), field);
  const std::pair<const char*, const char*> chat_cases[] = {
      {R"("messages": "hi")", "messages"},
      {R"("messages": ["hi"])", "messages[0]"},
      {R"("messages": [{"role": "king", "content": ""}])", "messages[0].role"},
      {R"("messages": [{"role": "user"}])", "messages[0].content"},
      {R"("messages": [{"role": "assistant", "tool_calls": [{"type": "custom"}]}])",
       "messages[0].tool_calls[0].type"},
      {R"("messages": [{"role": "assistant", "reasoning": "a", "reasoning_content": "b"}])",
       "messages[0].reasoning"},
      {R"("messages": [{"role": "system", "content": "", "tools": [{}]}])", "messages[0].tools"},
      {R"("enable_thinking": true, "chat_template_kwargs": {"enable_thinking": false})",
       "enable_thinking"},
      {R"("echo": true)", "echo"},
      {R"("top_logprobs": 2)", "top_logprobs"},
      {R"("tools": {})", "tools"},
      {R"("tool_choice": "any")", "tool_choice"},
      {R"("tool_choice": {"type": "allowed_tools"})", "tool_choice.allowed_tools"},
      {R"("tool_choice": {"type": "custom"})", "tool_choice.type"},
      {R"("chat_template_kwargs": 1)", "chat_template_kwargs"},
      {R"("functions": [{}])", "functions"},
      {R"("modalities": ["text", "audio"])", "modalities"},
      {R"("reasoning_effort": 3)", "reasoning_effort"}};
  for (const auto& [members, field] : chat_cases) ExpectRefused(Chat(members), field);
  EXPECT_THAT(Chat(R"("messages": [{"role": "user", "content": [{"type": "image_url"}]}])")
                  .status()
                  .message(),
              StartsWith(R"(messages[0].content[0].type is "image_url")"));
}

TEST(RequestReaderTest, BoundsWhatOneRequestMultipliesInto) {
  std::string prompts = R"("prompt": ["a")";
  for (int i = 1; i < 17; ++i) prompts += R"(, "a")";
  EXPECT_TRUE(Text(prompts + R"(], "n": 120)").ok());
  ExpectRefused(Text(prompts + R"(], "n": 121)"), "n");
}

TEST(RequestReaderTest, RefusesABodyThatIsNoJsonObject) {
  for (const std::string& body : {std::string(), std::string("[]"), std::string("{} x"),
                                  std::string("{\"a\": NaN}"), std::string("{\"a\": \"\xFF\"}"),
                                  std::string(R"({"a": "\ud80)"), std::string(1 << 20, '[')}) {
    const absl::Status status = ReadChatRequest(body, kDefaults).status();
    EXPECT_THAT(status.message(), StartsWith("the body "));
    EXPECT_EQ(HttpStatusOf(status), 400);
  }
}

TEST(RequestReaderTest, ReadsALoneSurrogateAsTheReplacementCharacter) {
  const std::pair<const char*, const char*> cases[] = {
      {R"(ok \ud83c)", "ok \uFFFD"},
      {R"(\uDF89\uD83C)", "\uFFFD\uFFFD"},
      {R"(\ud83c\ud83c\udf89\udf89)", "\uFFFD🎉\uFFFD"},
      {R"(\ud83c\n\udf89\u00e9)", "\uFFFD\n\uFFFDé"},
      {R"(\\ud83c\\\ud83c)", "\\ud83c\\\uFFFD"}};
  for (const auto& [escaped, text] : cases) {
    EXPECT_EQ(First(Text(absl::StrCat(R"("prompt": ")", escaped, "\""))).text(), text);
  }
}

TEST(RequestReaderTest, TheRoutersErrorsGetTheClientsNames) {
  const FieldNames names = Chat(R"("max_completion_tokens": 1, "repetition_penalty": 0,
                                   "response_format": {"type": "json_object"})")
                               ->field_names;
  const std::pair<const char*, const char*> cases[] = {
      {"mirostat.tau is 0", "mirostat_tau is 0"},
      {"sampling.repeat_penalty is 0", "repetition_penalty is 0"},
      {"logprobs.top is 21", "top_logprobs is 21"},
      {"stop_strings[0] is empty", "stop[0] is empty"},
      {"constraint.json_schema: no text fits", "response_format: no text fits"},
      {"9 tokens are too many; lower max_tokens.",
       "9 tokens are too many; lower max_completion_tokens."}};
  for (const auto& [from, to] : cases) {
    EXPECT_EQ(RenameFields(absl::InvalidArgumentError(from), names).message(), to);
  }
}

}  // namespace
}  // namespace tandem
