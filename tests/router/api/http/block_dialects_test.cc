// What /v1/responses and /v1/messages do with pieces that a real model seldom gives on demand.

#include <gmock/gmock.h>

#include <chrono>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tests/router/api/http/server_fixture.h"
#include "tests/router/api/http/test_client.h"

namespace tandem {
namespace {

using nlohmann::json;

constexpr char kStreamedMessage[] = R"({"messages": [], "stream": true})";
constexpr char kStreamedResponse[] = R"({"input": "a", "stream": true})";

class BlockDialectsTest : public ServerFixture {
 protected:
  // The types of a stream's events, the last of which is left in `last`.
  std::vector<std::string> ReadTypes(TestClient& client) {
    std::vector<std::string> types;
    for (const std::string& event : client.ReadEvents()) {
      last = json::parse(event);
      types.push_back(last["type"]);
    }
    return types;
  }

  json last;
};

TEST_F(BlockDialectsTest, ASilentStreamShowsThatItIsAlive) {
  Serve({.tick_time = std::chrono::milliseconds(1)});
  const char* cases[][5] = {
      {"/v1/messages", kStreamedMessage, "message_start", "ping", "message_stop"},
      {"/v1/responses", kStreamedResponse, "response.created", "response.in_progress",
       "response.completed"}};
  int call = 0;
  for (const auto& [path, body, first, sign_of_life, end] : cases) {
    TestClient client(port());
    client.Post(path, body);
    EXPECT_EQ(client.ReadReply().status, 200);
    EXPECT_EQ(json::parse(client.ReadEvent())["type"], first);
    for (int i = 0; i < 3; ++i) EXPECT_EQ(json::parse(client.ReadEvent())["type"], sign_of_life);
    inference.call(call++).Finish("text: 'x' tokens {} finish_reason: FINISH_REASON_STOP");
    EXPECT_THAT(ReadTypes(client), testing::Not(testing::Contains(first)));
    EXPECT_EQ(last["type"], end);
  }
}

TEST_F(BlockDialectsTest, OnePieceMayEndACallAndBeginTextAndAnotherCall) {
  TestClient client(port());
  client.Post("/v1/messages", R"({"messages": []})");
  inference.call(0).Emit(
      "tokens {} tool_calls { id: 'c1' name: 'f' arguments_json: '{\"a\": 1.' }");
  inference.call(0).Finish(R"(tokens {} text: 'and' tool_calls { arguments_json: '50}' }
      tool_calls { index: 1 id: 'c2' name: 'g' } tool_calls { index: 1 arguments_json: '{"b' }
      finish_reason: FINISH_REASON_LENGTH usage { prompt_tokens: 9 cached_tokens: 4 })");
  const std::string body = client.ReadReply().body;
  EXPECT_THAT(body, testing::HasSubstr("1.50"));
  json message = json::parse(body);
  EXPECT_EQ(message["content"], R"([
      {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1.5}},
      {"type": "text", "text": "and"},
      {"type": "tool_use", "id": "c2", "name": "g", "input": {}, "partial_json": "{\"b"}])"_json);
  EXPECT_EQ(message["stop_reason"], "max_tokens");
  EXPECT_EQ(message["usage"]["input_tokens"], 5);
  EXPECT_EQ(message["usage"]["cache_read_input_tokens"], 4);
}

// A client may run a call as soon as its block ends.
TEST_F(BlockDialectsTest, ACallDoesNotEndIfItsGenerationFails) {
  TestClient client(port());
  const auto fail = [&](int index, const char* path, const char* body) {
    client.Post(path, body);
    inference.call(index).Emit(R"(tokens {} tool_calls { id: 'c' name: 'f' arguments_json: '{}' }
                                  finish_reason: FINISH_REASON_TOOL_CALLS)");
    inference.call(index).sink->OnDone(absl::UnavailableError("the replica is gone"));
    EXPECT_EQ(client.ReadReply().status, 200);
    return ReadTypes(client);
  };
  EXPECT_THAT(
      fail(0, "/v1/messages", kStreamedMessage),
      testing::ElementsAre("message_start", "content_block_start", "content_block_delta", "error"));
  EXPECT_EQ(last["error"],
            R"({"type": "overloaded_error", "message": "the replica is gone"})"_json);
  EXPECT_THAT(
      fail(1, "/v1/responses", kStreamedResponse),
      testing::ElementsAre("response.created", "response.in_progress", "response.output_item.added",
                           "response.function_call_arguments.delta", "response.failed"));
  EXPECT_EQ(last["response"]["error"]["code"], "server_error");
  EXPECT_EQ(last["response"]["output"][0]["status"], "incomplete");
}

TEST_F(BlockDialectsTest, TheServersOwnRefusalsTakeThePathsForm) {
  Serve({.body_bytes = 10});
  TestClient client(port());
  client.Post("/v1/messages?beta=true", kStreamedMessage);
  EXPECT_EQ(json::parse(client.ReadReply().body), R"({"type": "error", "error": {
      "type": "request_too_large", "message": "the body is over 10 bytes"}})"_json);
}

}  // namespace
}  // namespace tandem
