#include <gmock/gmock.h>

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "router/api/openai/logprobs_writer.h"
#include "tests/router/api/http/server_fixture.h"
#include "tests/router/api/http/test_client.h"

namespace tandem {
namespace {

using nlohmann::json;
using testing::HasSubstr;

constexpr char kChat[] = "/v1/chat/completions";
constexpr char kCompletions[] = "/v1/completions";

class OpenAiApiTest : public ServerFixture {
 protected:
  void SetUp() override {
    ServerFixture::SetUp();
    client = std::make_unique<TestClient>(port());
  }

  json ReadJson(int status = 200) {
    const TestReply reply = client->ReadReply();
    EXPECT_EQ(reply.status, status) << reply.body;
    return json::parse(reply.body);
  }

  std::vector<json> ReadChunks() {
    EXPECT_EQ(client->ReadReply().status, 200);
    std::vector<json> chunks;
    for (std::string event; (event = client->ReadEvent()) != "[DONE]";) {
      chunks.push_back(json::parse(event));
    }
    EXPECT_EQ(client->ReadEvent(), "");
    return chunks;
  }

  std::unique_ptr<TestClient> client;
};

TEST_F(OpenAiApiTest, DescribesTheModelAndItsHealth) {
  const json entry = R"({"id": "org/tiny", "object": "model", "created": 0, "owned_by": "tandem",
                         "max_model_len": 64, "fingerprints": [], "tandem_version": "",
                         "hub_commit": null})"_json;
  EXPECT_EQ(json::parse(client->Get("/v1/models?x=1").body)["data"], json::array({entry}));
  EXPECT_EQ(json::parse(client->Get("/v1/models/org/tiny").body), entry);
  EXPECT_EQ(json::parse(client->Get("/v1/models/org%2Ftin%79").body), entry);
  EXPECT_THAT(client->Get("/v1/models/a+b%20c?d=%").body, testing::HasSubstr("a+b c"));
  EXPECT_THAT(client->Get("/v1/models/100%").body, testing::HasSubstr("100%"));
  EXPECT_EQ(client->Get("/v1/models/other%F").status, 404);
  EXPECT_EQ(json::parse(client->Get("/%FF").body)["error"]["type"], "invalid_request_error");
  EXPECT_THAT(client->Get(kChat).header, HasSubstr("405 Method Not Allowed"));
  EXPECT_EQ(client->Get("/health").status, 200);
  inference.ready_replicas = 0;
  EXPECT_EQ(client->Get("/health").status, 503);
}

TEST_F(OpenAiApiTest, ChoicesShareASeedAndATimeAndCountThePromptOnce) {
  client->Post(kChat, R"({"messages": [], "n": 2, "return_token_ids": true})");
  inference.call(1).Finish(R"(text: 'two' tokens { id: 2 } finish_reason: FINISH_REASON_LENGTH
                              usage { prompt_tokens: 9 completion_tokens: 1 cached_tokens: 8 })");
  inference.call(0).Emit("fingerprint: 'fp' reasoning: 'hm' tokens { id: 3 }");
  inference.call(0).Finish(R"(text: 'one' tokens { id: 4 } finish_reason: FINISH_REASON_STOP
                              usage { prompt_tokens: 9 completion_tokens: 2 cached_tokens: 4 })");
  json reply = ReadJson();
  for (int i = 0; i < 2; ++i) {
    const v1::GenerateRequest& request = inference.call(i).request;
    EXPECT_EQ(request.choice(), i);
    EXPECT_EQ(reply["seed"], request.sampling().seed());
    EXPECT_EQ(reply["created"], request.chat().unix_time());
  }
  EXPECT_LT(reply["seed"], 1ULL << 53);
  for (const char* varying : {"id", "seed", "created"}) EXPECT_EQ(reply.erase(varying), 1);
  EXPECT_EQ(reply, R"({"object": "chat.completion", "model": "org/tiny", "system_fingerprint": "fp",
    "prompt_token_ids": [0, 1, 2, 3], "choices": [
      {"index": 0, "message": {"role": "assistant", "content": "one", "reasoning_content": "hm"},
       "finish_reason": "stop", "token_ids": [3, 4], "logprobs": null},
      {"index": 1, "message": {"role": "assistant", "content": "two"},
       "finish_reason": "length", "token_ids": [2], "logprobs": null}],
    "usage": {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12,
              "prompt_tokens_details": {"cached_tokens": 4}}})"_json);
}

void EmitTwoCalls(const FakeInference::Call& call) {
  call.Emit("tokens {} reasoning: 'hm'");
  call.Emit("tokens {}");
  call.Emit("tokens {} tool_calls { id: 'c1' name: 'f' arguments_json: '{' }");
  call.Finish(R"(tokens {} tool_calls { arguments_json: '}' }
                 tool_calls { index: 1 id: 'c2' name: 'g' arguments_json: '{}' }
                 finish_reason: FINISH_REASON_TOOL_CALLS usage { completion_tokens: 4 })");
}

TEST_F(OpenAiApiTest, GivesToolCallsWholeAndStreamed) {
  client->Post(kChat, R"({"messages": []})");
  EmitTwoCalls(inference.call(0));
  EXPECT_EQ(ReadJson()["choices"][0]["message"], R"({"role": "assistant", "content": null,
    "reasoning_content": "hm", "tool_calls": [
      {"id": "c1", "type": "function", "function": {"name": "f", "arguments": "{}"}},
      {"id": "c2", "type": "function", "function": {"name": "g", "arguments": "{}"}}]})"_json);

  client->Post(kChat,
               R"({"messages": [], "stream": true, "stream_options": {"include_usage": true}})");
  EmitTwoCalls(inference.call(1));
  std::vector<json> chunks = ReadChunks();
  json choices;
  for (json& chunk : chunks) {
    EXPECT_EQ(chunk["object"], "chat.completion.chunk");
    EXPECT_EQ(chunk["id"], chunks[0]["id"]);
    EXPECT_EQ(chunk.at("usage").is_null(), &chunk != &chunks.back());
    choices.push_back(chunk["choices"]);
  }
  EXPECT_EQ(chunks.back()["usage"]["completion_tokens"], 4);
  EXPECT_EQ(choices, R"([
    [{"index": 0, "finish_reason": null, "logprobs": null,
      "delta": {"role": "assistant", "content": "", "reasoning_content": "hm"}}],
    [{"index": 0, "finish_reason": null, "logprobs": null, "delta": {"tool_calls": [
      {"index": 0, "id": "c1", "type": "function", "function": {"name": "f", "arguments": "{"}}]}}],
    [{"index": 0, "finish_reason": "tool_calls", "logprobs": null, "delta": {"tool_calls": [
      {"index": 0, "function": {"arguments": "}"}},
      {"index": 1, "id": "c2", "type": "function", "function": {"name": "g", "arguments": "{}"}}]}}],
    []])"_json);
}

TEST_F(OpenAiApiTest, ReportsLoneBytesAndNonFiniteLogprobsAsValidJson) {
  client->Post(kChat, R"({"messages": [], "logprobs": true, "top_logprobs": 2})");
  inference.call(0).Finish(R"(finish_reason: FINISH_REASON_LENGTH tokens {
      piece: '\xF0' logprob: -0.1 top { piece: 'a' logprob: -inf } top { logprob: nan } })");
  json entry = ReadJson()["choices"][0]["logprobs"]["content"][0];
  EXPECT_EQ(entry["logprob"].get<double>(), -0.1F);
  entry.erase("logprob");
  EXPECT_EQ(entry, R"({"token": "bytes:\\xf0", "bytes": [240], "top_logprobs": [
      {"token": "a", "logprob": -9999, "bytes": [97]},
      {"token": "", "logprob": -9999, "bytes": []}]})"_json);
}

constexpr char kPromptStart[] =
    "prompt_logprobs { piece: ' caf' logprob: -1 top { piece: 'a' logprob: -0.5 } }";
constexpr char kPromptEnd[] = R"(prompt_logprobs { piece: '\xC3' logprob: -2 }
                                 prompt_logprobs { piece: '\xA9' logprob: -3 })";

TEST_F(OpenAiApiTest, EchoesAndScoresTokenPrompts) {
  client->Post(kCompletions,
               R"({"prompt": [[0, 1, 2, 3], [2]], "echo": true, "logprobs": 1, "max_tokens": 0})");
  inference.call(1).Finish("finish_reason: FINISH_REASON_LENGTH usage { prompt_tokens: 1 }");
  inference.call(0).Emit(kPromptStart);
  inference.call(0).Emit(kPromptEnd);
  inference.call(0).Finish("finish_reason: FINISH_REASON_LENGTH usage { prompt_tokens: 4 }");
  json reply = ReadJson();
  EXPECT_EQ(reply["usage"]["prompt_tokens"], 5);
  EXPECT_EQ(reply["choices"], R"([
    {"index": 0, "text": "<s> café", "finish_reason": "length", "logprobs": {
      "tokens": ["<s>", " caf", "bytes:\\xc3", "bytes:\\xa9"], "token_logprobs": [null, -1, -2, -3],
      "top_logprobs": [null, {"a": -0.5, " caf": -1}, {"bytes:\\xc3": -2}, {"bytes:\\xa9": -3}],
      "text_offset": [0, 3, 7, 7]}},
    {"index": 1, "text": "\ufffd", "finish_reason": "length", "logprobs": {
      "tokens": ["bytes:\\xc3"], "token_logprobs": [null], "top_logprobs": [null],
      "text_offset": [0]}}])"_json);
}

TEST_F(OpenAiApiTest, StreamsAnEchoWithItsFirstToken) {
  client->Post(kCompletions, R"({"prompt": "café", "echo": true, "logprobs": 0, "stream": true})");
  inference.call(0).Emit(kPromptStart);
  inference.call(0).Emit(kPromptEnd);
  inference.call(0).Emit("text: '!' tokens { piece: '!' logprob: -4 }");
  inference.call(0).Finish(
      "text: '?' tokens { piece: '?' logprob: -5 } finish_reason: FINISH_REASON_LENGTH");
  std::vector<json> chunks = ReadChunks();
  ASSERT_EQ(chunks.size(), 2);
  json& first = chunks[0]["choices"][0];
  EXPECT_EQ(first["text"], "café!");
  EXPECT_EQ(first["logprobs"]["token_logprobs"], "[null, -1, -2, -3, -4]"_json);
  EXPECT_EQ(first["logprobs"]["text_offset"], "[0, 0, 3, 3, 4]"_json);
  EXPECT_EQ(chunks[1]["choices"][0]["text"], "?");
  EXPECT_EQ(chunks[1]["choices"][0]["logprobs"]["text_offset"], "[5]"_json);
}

TEST(TextOffsetsTest, CountsABrokenCharacterAsOne) {
  TextOffsets offsets;
  std::vector<size_t> starts;
  for (const char* piece : {"a\xF0", "\x9F", "", "\x99\x82", "\xF0\x9F", "b", "\x80", "c"}) {
    starts.push_back(offsets.Add(piece));
  }
  EXPECT_THAT(starts, testing::ElementsAre(0, 1, 1, 1, 2, 3, 4, 5));
}

TEST_F(OpenAiApiTest, MapsTheRoutersErrors) {
  using enum absl::StatusCode;
  const std::pair<absl::StatusCode, int> cases[] = {
      {kInvalidArgument, 400},   {kNotFound, 404},    {kUnimplemented, 400},     {kInternal, 500},
      {kResourceExhausted, 429}, {kUnavailable, 503}, {kFailedPrecondition, 400}};
  int index = 0;
  for (const auto& [code, status] : cases) {
    client->Post(kChat, R"({"messages": [], "stream": true})");
    inference.call(index).Emit("fingerprint: 'fp'");
    inference.call(index++).sink->OnDone(absl::Status(code, "mirostat.eta is 0"));
    json error = ReadJson(status)["error"];
    EXPECT_EQ(error["message"], "mirostat_eta is 0");
    EXPECT_EQ(error["param"], "mirostat_eta");
    EXPECT_EQ(error["type"], status < 500 ? "invalid_request_error" : "server_error");
  }
}

TEST_F(OpenAiApiTest, AFullQueueInvitesARetry) {
  client->Post(kChat, R"({"messages": []})");
  inference.call(0).sink->OnDone(absl::ResourceExhaustedError("9 are waiting; try again later"));
  EXPECT_EQ(ReadJson(429)["error"]["code"], nullptr);
}

TEST_F(OpenAiApiTest, FeedsABatchInAsThereIsRoom) {
  inference.choices_at_once = 2;
  client->Post(kCompletions, R"({"prompt": ["a", "b"], "n": 2})");
  const auto finish = [&](int index) {
    const FakeInference::Call& call = inference.call(index);
    call.Finish("finish_reason: FINISH_REASON_STOP text: '" + call.request.text() +
                std::to_string(call.request.choice()) + "'");
  };
  inference.call(1).sink->OnDone(absl::ResourceExhaustedError("the queue is full"));
  for (const int index : {0, 2, 3, 4}) finish(index);
  json reply = ReadJson();
  std::vector<std::string> texts;
  for (json& choice : reply["choices"]) texts.push_back(choice["text"]);
  EXPECT_THAT(texts, testing::ElementsAre("a0", "a1", "b0", "b1"));
  EXPECT_EQ(inference.prompts_shared, 2);
  const Caller& first = inference.call(0).sink->caller();
  const Caller& last = inference.call(4).sink->caller();
  EXPECT_TRUE(first.class_pin != nullptr && first.class_pin == last.class_pin);
  EXPECT_TRUE(!first.is_follow_up && last.is_follow_up);
}

TEST_F(OpenAiApiTest, ABatchThatFindsNoRoomEvenAloneIsRefused) {
  client->Post(kCompletions, R"({"prompt": ["a", "b"]})");
  for (const int index : {0, 1, 2}) {
    inference.call(index).sink->OnDone(absl::ResourceExhaustedError("the queue is full"));
  }
  EXPECT_EQ(ReadJson(429)["error"]["message"], "the queue is full");
}

TEST_F(OpenAiApiTest, NamesBothClassesOfARequestThatChangedClass) {
  for (const int streams : {0, 1}) {
    client->Post(
        kChat,
        json{{"messages", json::array()}, {"allow_other_class", true}, {"stream", streams == 1}}
            .dump());
    const FakeInference::Call& call = inference.call(streams);
    EXPECT_TRUE(call.request.allow_other_class());
    call.Emit("fingerprint: 'bf16' text: 'a' tokens {}");
    call.Emit("fingerprint: 'int8' earlier_fingerprints: 'bf16'");
    call.Finish("text: 'b' tokens {} finish_reason: FINISH_REASON_STOP");
    std::vector<json> replies = streams ? ReadChunks() : std::vector<json>{ReadJson()};
    EXPECT_EQ(replies.back()["system_fingerprint"], "int8");
    EXPECT_EQ(replies.back()["earlier_fingerprints"], json::array({"bf16"}));
    if (!streams) continue;
    EXPECT_EQ(replies.front()["system_fingerprint"], "bf16");
    EXPECT_FALSE(replies.front().contains("earlier_fingerprints"));
  }
}

TEST_F(OpenAiApiTest, ATokenStaysTextInItsLogprobs) {
  client->Post(kCompletions, R"({"prompt": "a", "logprobs": 1})");
  inference.call(0).Finish(R"(finish_reason: FINISH_REASON_LENGTH
      tokens { piece: '"\\\n\0é' logprob: -0.0 top { piece: '"\\\n\0é' logprob: -1e-30 } })");
  json logprobs = ReadJson()["choices"][0]["logprobs"];
  const std::string piece("\"\\\n\0é", 6);
  EXPECT_EQ(logprobs["tokens"], json::array({piece}));
  EXPECT_TRUE(logprobs["token_logprobs"][0].is_number_float());
  EXPECT_EQ(logprobs["top_logprobs"][0], json::object({{piece, -1e-30F}}));
}

TEST_F(OpenAiApiTest, OneRefusedPromptFailsAStreamedBatch) {
  client->Post(kCompletions, R"({"prompt": ["a", "b"], "stream": true})");
  inference.call(0).Emit("text: 'x' tokens {}");
  inference.call(1).sink->OnDone(
      absl::InvalidArgumentError("prompt has 99 tokens; the context is 64"));
  EXPECT_EQ(ReadJson(400)["error"]["code"], "context_length_exceeded");
  EXPECT_TRUE(inference.call(0).cancelled);
  inference.call(0).Finish("finish_reason: FINISH_REASON_STOP");
  EXPECT_EQ(client->Get("/health").status, 200);
}

TEST_F(OpenAiApiTest, ChoicesBeginInOrderWhicheverIsFirstToAnswer) {
  client->Post(kChat, R"({"messages": [], "stream": true, "n": 3, "return_token_ids": true})");
  for (const int choice : {2, 0, 1}) {
    inference.call(choice).Finish(
        "fingerprint: 'fp' text: 'x' tokens {} finish_reason: FINISH_REASON_STOP");
  }
  json deltas;
  for (json& chunk : ReadChunks()) {
    EXPECT_EQ(chunk["system_fingerprint"], "fp");
    EXPECT_EQ(chunk.contains("prompt_token_ids"), deltas.empty());
    deltas.push_back({chunk["choices"][0]["index"], chunk["choices"][0]["delta"]});
  }
  EXPECT_EQ(deltas, R"([[0, {"role": "assistant", "content": ""}],
                        [1, {"role": "assistant", "content": ""}],
                        [2, {"role": "assistant", "content": "x"}],
                        [0, {"content": "x"}], [1, {"content": "x"}]])"_json);
}

TEST_F(OpenAiApiTest, ALaterErrorEndsTheStreamWithoutDone) {
  client->Post(kChat, R"({"messages": [], "stream": true, "n": 2})");
  inference.call(1).Emit("text: 'x' tokens {}");
  inference.call(1).sink->OnDone(absl::UnavailableError("the replica is gone"));
  EXPECT_EQ(client->ReadReply().status, 200);
  const std::vector<std::string> events = client->ReadEvents();
  ASSERT_EQ(events.size(), 3);
  EXPECT_EQ(json::parse(events[1])["choices"][0]["index"], 1);
  EXPECT_EQ(json::parse(events[2])["error"]["message"], "the replica is gone");
  EXPECT_TRUE(inference.call(0).cancelled);
}

}  // namespace
}  // namespace tandem
