// The thread pool and the scheduler as threads really use them. tests/sanitize runs this under
// TSan.

#include <gmock/gmock.h>

#include <future>
#include <numeric>
#include <thread>

#include "kernels/cpu/thread_pool.h"
#include "tests/engine/tiny_engine.h"
#include "tests/status_helpers.h"
#include "tests/worker/opening.h"
#include "worker/scheduler/scheduler.h"

namespace tandem {
namespace {

TEST(ThreadPool, RunsEachTaskOnceAndPublishesItsWrites) {
  for (const int threads : {1, 2, 5}) {
    cpu::ThreadPool pool(threads);
    std::vector<int> counts(70);
    std::vector<int> expected(70);
    for (int loop = 0; loop < 2000; ++loop) {
      const int tasks = loop * 37 % 71;
      pool.RunGrouped(tasks, 1 + loop % 3, [&](int task) { ++counts[task]; });
      for (int task = 0; task < tasks; ++task) ++expected[task];
      ASSERT_EQ(counts, expected);
      // Long enough for the helpers to fall asleep.
      if (loop % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  }
}

constexpr int kSessions = 4;
constexpr int kRequests = 6;
constexpr int kOutputTokens = 12;

v1::SessionRequest RequestToOpen(uint64_t sequence) {
  std::vector<TokenId> prompt(40);
  std::iota(prompt.begin(), prompt.end(), 0);
  v1::SessionRequest request;
  v1::Order& order = *request.add_orders();
  order.set_sequence(sequence);
  *order.mutable_open() = Opening(prompt, kOutputTokens);
  return request;
}

TEST(Scheduler, ServesSessionsThatPostAndHangUpFromTheirOwnThreads) {
  const auto engine = Must(LoadTinyEngine({}, Precision::kBFloat16, /*threads=*/3)).engine;
  struct Answer {
    std::string rows;
    int count = 0;
    std::promise<std::string> whole;
  };
  std::array<std::array<Answer, kRequests>, kSessions> answers;
  Inbox inbox;
  Scheduler scheduler(*engine, inbox, [&](SessionId session, const v1::SessionResponse& response) {
    for (const v1::Report& report : response.reports()) {
      if (report.sequence() >= kRequests) continue;
      Answer& answer = answers[session][report.sequence()];
      for (const v1::Row& row : report.rows()) {
        answer.rows += row.SerializeAsString();
        if (++answer.count == kOutputTokens) answer.whole.set_value(answer.rows);
      }
    }
  });
  std::thread stepping([&] { scheduler.Run(); });

  std::array<std::vector<std::string>, kSessions> seen;
  const auto drive = [&](SessionId session) {
    for (int request = 0; request < kRequests; ++request) {
      std::future<std::string> whole = answers[session][request].whole.get_future();
      inbox.Post({session, Inbox::Kind::kRequest, RequestToOpen(request)});
      while (whole.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
        EXPECT_LE(scheduler.load().free_tokens, engine->info().cache_tokens);
        EXPECT_LE(scheduler.load().running, kSessions * (kRequests + 1));
        std::ignore = engine->progress() + scheduler.in_step();
      }
      seen[session].push_back(whole.get());
    }
    inbox.Post({session, Inbox::Kind::kRequest, RequestToOpen(kRequests)});
    inbox.Post({session, Inbox::Kind::kClosed});
  };
  std::vector<std::jthread> sessions(kSessions);
  for (int session = 0; session < kSessions; ++session) {
    sessions[session] = std::jthread(drive, session);
  }
  sessions.clear();
  inbox.Close();
  stepping.join();
  EXPECT_THAT(seen, testing::Each(std::vector(kRequests, seen[0][0])));
}

}  // namespace
}  // namespace tandem
