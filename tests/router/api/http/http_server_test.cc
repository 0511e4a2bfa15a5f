#include "router/api/http/http_server.h"

#include <gmock/gmock.h>

#include <list>
#include <string>

#include "absl/strings/str_cat.h"
#include "tests/router/api/http/server_fixture.h"
#include "tests/router/api/http/test_client.h"

namespace tandem {
namespace {

using testing::AllOf;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

constexpr char kPath[] = "/v1/completions";
constexpr char kPlain[] = R"({"prompt": "a"})";
constexpr char kStreamed[] = R"({"prompt": "a", "stream": true})";
constexpr char kPiece[] = "text: 'b' tokens {}";
constexpr char kLastPiece[] = "text: 'c' tokens {} finish_reason: FINISH_REASON_STOP";

using HttpServerTest = ServerFixture;

TEST_F(HttpServerTest, NamesTheFlagOfABadPort) {
  for (const int bad : {port(), 65536, -1}) {
    EXPECT_THAT(HttpServer::Start("127.0.0.1", bad, api).status().message(),
                AllOf(HasSubstr("--http-port"), HasSubstr(std::to_string(bad))));
  }
}

TEST_F(HttpServerTest, KeepsAConnectionThroughStreamsAndErrors) {
  TestClient client(port());
  client.Post(kPath, kStreamed);
  inference.call(0).Finish(kLastPiece);
  EXPECT_THAT(client.ReadReply().header, HasSubstr("Content-Type: text/event-stream"));
  EXPECT_EQ(client.ReadEvents().back(), "[DONE]");
  client.Post(kPath, "{");
  EXPECT_EQ(client.ReadReply().status, 400);
  client.Send("HEAD /health HTTP/1.1\r\n\r\n");
  EXPECT_EQ(client.ReadHeader().status, 200);
  client.Send("GET /health HTTP/1.1\r\nConnection: close\r\n\r\n");
  EXPECT_EQ(client.ReadReply().status, 200);
  EXPECT_EQ(client.ReadUntilClosed(), "");
}

TEST_F(HttpServerTest, AnswersPipelinedRequestsInOrder) {
  TestClient client(port());
  client.Post(kPath, kPlain);
  const FakeInference::Call& call = inference.call(0);
  client.Send("GET /health HTTP/1.1\r\n\r\nGET /v1/models HTTP/1.1\r\n\r\n");
  call.Finish(kLastPiece);
  EXPECT_THAT(client.ReadReply().body, HasSubstr("text_completion"));
  EXPECT_THAT(client.ReadReply().body, HasSubstr("ready_replicas"));
  EXPECT_THAT(client.ReadReply().body, HasSubstr("owned_by"));
}

TEST_F(HttpServerTest, ContinuesAndReadsAChunkedBody) {
  TestClient client(port());
  client.Send(
      "POST /v1/completions HTTP/1.1\r\nExpect: 100-continue\r\n"
      "Transfer-Encoding: chunked\r\n\r\n");
  EXPECT_EQ(client.ReadReply().status, 100);
  client.Send("a\r\n{\"prompt\":\r\n5\r\n\"hi\"}\r\n0\r\n\r\n");
  EXPECT_EQ(inference.call(0).request.text(), "hi");
  inference.call(0).Finish(kLastPiece);
  EXPECT_EQ(client.ReadReply().status, 200);
}

TEST_F(HttpServerTest, StreamsToHttp10WithoutChunks) {
  TestClient client(port());
  client.Send(absl::StrCat("POST /v1/completions HTTP/1.0\r\nConnection: keep-alive\r\n",
                           "Content-Length: ", sizeof kStreamed - 1, "\r\n\r\n", kStreamed));
  inference.call(0).Finish(kLastPiece);
  EXPECT_THAT(client.ReadUntilClosed(),
              AllOf(Not(HasSubstr("chunked")), EndsWith("}\n\ndata: [DONE]\n\n")));
}

TEST_F(HttpServerTest, RefusesWhatIsTooLargeOrNotHttp) {
  Serve({.header_bytes = 1000, .body_bytes = 2000});
  const std::string post = "POST /v1/completions HTTP/1.1\r\n";
  const std::string filler(1 << 20, 'a');
  const std::pair<std::string, int> cases[] = {
      {post + "Content-Length: 1048576\r\n\r\n" + filler, 413},
      {post + "Content-Length: 2001\r\nExpect: 100-continue\r\n\r\n", 413},
      {post + "Transfer-Encoding: chunked\r\n\r\n100000\r\n" + filler, 413},
      {post + "Cookie: " + filler + "\r\n\r\n", 431},
      {post + "Content-Length: many\r\n\r\n", 400},
      {"\x16\x03\x01 hello\r\n\r\n", 400}};
  for (const auto& [request, status] : cases) {
    TestClient client(port());
    client.Send(request);
    const TestReply reply = client.ReadReply();
    EXPECT_EQ(reply.status, status) << request.substr(0, 100);
    EXPECT_THAT(reply.body, HasSubstr("invalid_request_error"));
    EXPECT_EQ(client.ReadUntilClosed(), "");
  }
}

TEST_F(HttpServerTest, ClosesIdleConnectionsButWaitsForAGeneration) {
  Serve({.idle_time = std::chrono::seconds(1)});
  TestClient waiting(port());
  waiting.Post(kPath, kStreamed);
  inference.call(0).Emit(kPiece);
  EXPECT_EQ(waiting.ReadReply().status, 200);

  TestClient silent(port());
  TestClient half_a_header(port());
  TestClient half_a_body(port());
  half_a_header.Send("GET /hea");
  half_a_body.Send("POST /v1/completions HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");
  for (TestClient* client : {&silent, &half_a_header, &half_a_body}) {
    EXPECT_EQ(client->ReadUntilClosed(), "");
  }
  inference.call(0).Finish(kLastPiece);
  EXPECT_EQ(waiting.ReadEvents().size(), 3);
  EXPECT_EQ(waiting.ReadUntilClosed(), "");
}

TEST_F(HttpServerTest, AHangUpCancelsEveryChoice) {
  int first = 0;
  for (const char* stream : {"false", "true"}) {
    for (const bool after_a_token : {false, true}) {
      TestClient client(port());
      client.Post(kPath, absl::StrCat(R"({"prompt": "a", "n": 3, "stream": )", stream, "}"));
      EXPECT_FALSE(inference.call(first + 2).cancelled);
      if (after_a_token) inference.call(first).Emit(kPiece);
      client.Close();
      for (int i = 0; i < 3; ++i) {
        const FakeInference::Call& call = inference.call(first++);
        EXPECT_TRUE(Eventually([&] { return call.cancelled.load(); }));
        call.sink->OnDone(absl::CancelledError());
      }
    }
  }
}

// Emits more than the kernel's socket buffers hold.
void Flood(const FakeInference::Call& call) {
  v1::GenerateResponse piece;
  piece.add_tokens();
  piece.set_text(std::string(1 << 20, 'a'));
  for (int i = 0; i < 24; ++i) call.sink->OnResponse(piece);
}

TEST_F(HttpServerTest, ASlowReaderShowsInTheBacklog) {
  TestClient client(port());
  client.Post(kPath, kStreamed);
  const FakeInference::Call& call = inference.call(0);
  EXPECT_EQ(call.sink->backlog(), 0);
  Flood(call);
  EXPECT_TRUE(Eventually([&] { return call.sink->backlog() > (8 << 20); }));
  EXPECT_EQ(TestClient(port()).Get("/health").status, 200);
  EXPECT_EQ(client.ReadReply().status, 200);
  for (int i = 0; i < 24; ++i) EXPECT_GT(client.ReadEvent().size(), 1 << 20);
  EXPECT_TRUE(Eventually([&] { return call.sink->backlog() == 0; }));
}

TEST_F(HttpServerTest, AReaderThatStopsIsDropped) {
  Serve({.idle_time = std::chrono::seconds(1)});
  const TestClient client(port());
  client.Post(kPath, kStreamed);
  Flood(inference.call(0));
  EXPECT_TRUE(Eventually([&] { return inference.call(0).cancelled.load(); }));
}

TEST_F(HttpServerTest, ServesManyStreamsAtOnce) {
  constexpr int kStreams = 200;
  std::list<TestClient> clients;
  for (int i = 0; i < kStreams; ++i) {
    clients.emplace_back(port()).Post(kPath, kStreamed);
    inference.call(i).Emit(absl::StrCat("tokens {} text: 'for ", i, ".'"));
  }
  int i = 0;
  for (TestClient& client : clients) {
    EXPECT_EQ(client.ReadReply().status, 200);
    EXPECT_THAT(client.ReadEvent(), HasSubstr(absl::StrCat("for ", i++, ".")));
  }
}

TEST_F(HttpServerTest, StoppingCancelsWhatRunsAndSinksOutliveIt) {
  TestClient client(port());
  client.Post(kPath, kPlain);
  const FakeInference::Call& call = inference.call(0);
  server.reset();
  EXPECT_TRUE(call.cancelled);
  EXPECT_EQ(client.ReadUntilClosed(), "");
  call.Finish(kLastPiece);
  EXPECT_EQ(call.sink->backlog(), 0);
}

// A server that listens on a network cannot know the names of its Services and load balancers.
TEST(OriginPolicyTest, OnlyAServerOnLoopbackChecksTheHost) {
  for (const char* host : {"127.0.0.1", "127.1.2.3", "::1", "[::1]"}) EXPECT_TRUE(IsLoopback(host));
  for (const char* host : {"0.0.0.0", "::", "192.0.2.1"}) EXPECT_FALSE(IsLoopback(host));
  EXPECT_TRUE(OriginPolicy().Check({.host = "tandem.models:8000"}).ok());
  EXPECT_FALSE(OriginPolicy().Check({.origin = "http://a.example", .host = "a.example"}).ok());
}

}  // namespace
}  // namespace tandem
