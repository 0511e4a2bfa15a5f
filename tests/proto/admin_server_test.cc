#include "proto/runtime/admin_server.h"

#include <gmock/gmock.h>

#include <list>

#include "tests/router/api/http/test_client.h"
#include "tests/status_helpers.h"

namespace tandem {
namespace {

class AdminServerTest : public testing::Test {
 protected:
  TestReply Get(std::string_view path) const { return TestClient(server->port()).Get(path); }
  std::vector<int> ProbeStatuses() const {
    return {Get("/startupz").status, Get("/readyz?verbose").status, Get("/livez").status};
  }

  const std::unique_ptr<AdminServer> server = Must(AdminServer::Start("127.0.0.1", 0));
};

TEST_F(AdminServerTest, IsOnlyLiveUnlessTheProgramIsAttached) {
  EXPECT_THAT(ProbeStatuses(), testing::ElementsAre(503, 503, 200));
  std::shared_ptr<void> attached =
      server->Attach({.live = [] { return false; }, .metrics = [] { return "up 1\n"; }});
  EXPECT_THAT(ProbeStatuses(), testing::ElementsAre(200, 200, 503));
  EXPECT_EQ(Get("/metrics").body, "up 1\n");
  attached.reset();
  EXPECT_THAT(ProbeStatuses(), testing::ElementsAre(503, 503, 200));
  EXPECT_EQ(Get("/metrics").body, "");
}

TEST_F(AdminServerTest, RefusesWhatItDoesNotServe) {
  EXPECT_EQ(Get("/v1/models").status, 404);
  TestClient poster(server->port());
  poster.Post("/livez", "");
  EXPECT_EQ(poster.ReadReply().status, 405);
  const std::string endless = "GET /livez HTTP/1.1\r\nCookie: " + std::string(20'000, 'a');
  for (const std::string& junk : {std::string("\x16\x03\x01 hello\r\n\r\n"), endless}) {
    TestClient client(server->port());
    client.Send(junk);
    EXPECT_EQ(client.ReadUntilClosed(), "");
  }
  EXPECT_THAT(AdminServer::Start("127.0.0.1", server->port()).status().message(),
              testing::HasSubstr("--admin-port"));
}

TEST_F(AdminServerTest, SlowClientsKeepNoProbeOut) {
  const std::shared_ptr<void> attached =
      server->Attach({.metrics = [] { return std::string(32 << 20, '#'); }});
  const TestClient never_reads(server->port());
  never_reads.Send("GET /metrics HTTP/1.1\r\n\r\n");
  EXPECT_EQ(Get("/livez").status, 200);
  std::list<TestClient> slow;
  for (int i = 0; i < 100; ++i) slow.emplace_back(server->port()).Send("GET /liv");
  EXPECT_EQ(Get("/livez").status, 200);
  EXPECT_EQ(slow.front().ReadUntilClosed(), "");
  slow.back().Send("ez HTTP/1.1\r\n\r\n");
  EXPECT_EQ(slow.back().ReadReply().status, 200);
}

}  // namespace
}  // namespace tandem
