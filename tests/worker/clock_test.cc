// What the scheduler does with time, under a clock that the test sets.

#include <gmock/gmock.h>

#include "tests/worker/bench.h"

namespace tandem {
namespace {

using std::chrono::seconds;

class SchedulerTime : public testing::Test {
 protected:
  SchedulerOptions Options() {
    return {.clock = [this] { return now; }};
  }

  TimePoint now = TimePoint() + std::chrono::hours(1);
};

TEST_F(SchedulerTime, ASequenceInLockStepLosesItsCacheOnlyOnceItsRouterIsSilent) {
  Bench bench({.cache_tokens = 32}, Options());
  v1::OpenOrder open = Opening(std::vector<TokenId>(20, 1), 10);
  open.set_speculation(v1::SPECULATION_ALWAYS);
  open.mutable_step()->set_credit(1);
  const Bench::Request& holder = bench.Start(open);
  bench.Run();
  const Bench::Request& waiter = bench.Start(Opening(std::vector<TokenId>(20, 2), 3));
  now += seconds(1);
  bench.Run();
  EXPECT_EQ(std::pair(holder.drops, waiter.rows.size()), std::pair(0, 0UL));
  now += seconds(2);
  bench.Run();
  EXPECT_EQ(std::pair(holder.drops, waiter.rows.size()), std::pair(1, 3UL));
}

TEST_F(SchedulerTime, ARequestsAgeCountsFromWhenItReachedItsRouter) {
  Bench bench({.max_batch_tokens = 4}, Options());
  bench.Start(Opening(std::vector<TokenId>(12, 1), 1, /*age_seconds=*/100));
  const Bench::Request& earlier = bench.Start(Opening(std::vector<TokenId>(12, 2), 1));
  bench.Run(1);
  now += seconds(10);
  const Bench::Request& younger = bench.Start(Opening(std::vector<TokenId>(12, 3), 1, 9));
  const Bench::Request& older = bench.Start(Opening(std::vector<TokenId>(12, 4), 1, 11));
  for (const Bench::Request* next : {&older, &earlier, &younger}) {
    bench.Run(next == &older ? 4 : 2);
    EXPECT_EQ(next->rows.size(), 0);
    bench.Run(1);
    EXPECT_EQ(next->rows.size(), 1);
  }
}

TEST_F(SchedulerTime, KeysShareAWorkerForAMinuteAfterTheSecondCame) {
  const EngineInfo engine = {.vocab_size = 9, .context_length = 9, .cache_tokens = 9};
  TaskTable tasks(engine);
  const auto open_and_close = [&](uint64_t id, const char* key) {
    v1::Order order;
    order.set_sequence(id);
    *order.mutable_open() = Opening({1}, 1);
    order.mutable_open()->set_tenant(key);
    tasks.Apply(1, order, now);
    tasks.EndSession(1);
    tasks.Sweep([](Task& /*task*/, bool over) { EXPECT_TRUE(over); });
  };
  open_and_close(1, "first");
  EXPECT_FALSE(tasks.tenants().shared(now));
  open_and_close(2, "second");
  EXPECT_TRUE(tasks.tenants().shared(now + seconds(59)));
  EXPECT_FALSE(tasks.tenants().shared(now + seconds(61)));
}

TEST_F(SchedulerTime, WithOverlapAMaskIsAwaitedThroughHalfOfTheRunningPass) {
  for (const int late_by : {4, 6}) {
    std::function<void()> at_next_look;
    const auto clock = [&] {
      if (at_next_look) std::exchange(at_next_look, nullptr)();
      return now;
    };
    Bench bench(EngineLimits(), {.overlaps = true, .clock = clock});
    v1::OpenOrder open = Opening({1}, 9);
    open.set_masked(true);
    *open.mutable_step()->add_masks() = MaskOf(0, {1, 1, 1}).masks(0);
    const Bench::Request& request = bench.Start(open);
    bench.Run(1);
    // The first pass takes ten seconds, and the second is queued before it ends.
    now += seconds(10);
    bench.Run(1);
    now += seconds(late_by);
    at_next_look = [&] { bench.Step(request, MaskOf(1, {1, 1, 1})); };
    bench.Run(1);
    EXPECT_EQ(request.rows.size(), late_by < 5 ? 2 : 1);
  }
}

TEST(BatchPlanner, CutsAPromptToWhatTheStreamsCanBear) {
  const std::unique_ptr<Engine> engine = Must(LoadTinyEngine()).engine;
  PrefixCache prefixes(engine->cache());
  TaskTable tasks(engine->info());
  CacheAdmission admission(engine->cache(), prefixes, tasks);
  const PassCosts costs;
  BatchPlanner planner(engine->info(), tasks, admission, costs, /*paces_prompts=*/true);
  const auto open = [&](uint64_t id, int prompt_tokens) {
    v1::Order order;
    order.set_sequence(id);
    *order.mutable_open() = Opening(std::vector<TokenId>(prompt_tokens, 1), 5);
    tasks.Apply(1, order, TimePoint());
  };
  open(1, 1);
  ASSERT_EQ(planner.Plan(1, TimePoint()).rows(), 1);
  open(2, 300);
  // A lone row takes 100 ms, and a prompt's row adds 2.1 ms. A prompt may add 110 ms.
  planner.Observe({.rows = 1}, Seconds(0.1));
  planner.Observe({.rows = 11, .prompt_rows = 10}, Seconds(0.121));
  const PassPlan plan = planner.Plan(2, TimePoint());
  ASSERT_EQ(plan.chunks.size(), 2);
  EXPECT_EQ(plan.chunks[1].rows, 52);
}

}  // namespace
}  // namespace tandem
