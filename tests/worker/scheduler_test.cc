#include "worker/scheduler/scheduler.h"

#include <gmock/gmock.h>

#include <random>

#include "kernels/cpu/cpu_backend.h"
#include "proto/wire.h"
#include "tests/engine/random_mixes.h"
#include "tests/worker/bench.h"

namespace tandem {
namespace {

TEST(Scheduler, RandomTrafficOnASmallCacheGivesEachItsOwnAnswer) {
  for (const auto& [batch, keys, overlaps] : {std::tuple(1, 1, false),
                                              {5, 1, false},
                                              {64, 1, false},
                                              {5, 2, false},
                                              {64, 7, false},
                                              {1, 1, true},
                                              {5, 2, true},
                                              {64, 1, true},
                                              {64, 7, true}}) {
    std::mt19937 random(batch);
    Bench bench({.cache_tokens = 128, .max_batch_tokens = batch}, {.overlaps = overlaps});
    std::vector<std::pair<v1::OpenOrder, const Bench::Request*>> kept;
    for (int i = 0; i < 60; ++i) {
      // A common start, and then one of a few branches.
      std::vector<TokenId> prompt(1 + random() % 60, 7);
      for (size_t at = random() % 50; at < prompt.size(); ++at) prompt[at] = i % 3;
      v1::OpenOrder open = Opening(prompt, 1 + random() % 68, 1000 - i);
      open.set_tenant(std::to_string(i % keys));
      if (i % 4 == 0) open.set_score_from(1 + random() % prompt.size());
      const Bench::Request& request = bench.Start(open);
      bench.Run(random() % 20);
      if (i % 5 == 0) {
        bench.Close(request);
      } else {
        kept.emplace_back(open, &request);
      }
    }
    bench.Run();
    for (const auto& [open, request] : kept) {
      ASSERT_EQ(request->open.committed_size(), open.max_tokens());
      ASSERT_EQ(request->rows, Alone(open));
    }
    EXPECT_TRUE(bench.idle());
    EXPECT_EQ(bench.load().preemptions > 0, batch > 1) << overlaps;
  }
}

TEST(Scheduler, PrefillAndDecodeShareAPass) {
  Bench bench({.max_batch_tokens = 11});
  const Bench::Request& decoding = bench.Start(Opening({1}, 50));
  bench.Run(1);
  const Bench::Request& prefilling = bench.Start(Opening(std::vector<TokenId>(30, 2), 50));
  bench.Run(3);
  EXPECT_EQ(decoding.rows.size(), 4);
  EXPECT_EQ(prefilling.rows.size(), 1);
}

TEST(Scheduler, AShortPromptPassesLongOnesButNotAReplay) {
  for (const bool replay : {false, true}) {
    Bench bench({.max_batch_tokens = 16});
    v1::OpenOrder oldest = Opening(std::vector<TokenId>(200, 1), 2, 30);
    if (replay) oldest.add_committed(1);
    const Bench::Request& first = bench.Start(oldest);
    const Bench::Request& second = bench.Start(Opening(std::vector<TokenId>(200, 2), 1, 20));
    bench.Run(1);
    const Bench::Request& brief = bench.Start(Opening(std::vector<TokenId>(12, 3), 1));
    bench.Run(2);
    EXPECT_EQ(brief.rows.size(), replay ? 0 : 1);
    bench.Run(11);
    EXPECT_GT(first.rows.size(), 0);
    EXPECT_EQ(second.rows.size(), 0);
  }
}

TEST(Scheduler, ASuspectSharesNoPassUntilItIsCleared) {
  Bench bench;
  const Bench::Request& neighbour = bench.Start(Opening({1}, 50, 99));
  bench.Run(2);
  v1::OpenOrder open = Opening({2, 3}, 9);
  open.set_alone_until(4);
  const Bench::Request& suspect = bench.Start(open);
  bench.Run(4);
  EXPECT_EQ(std::pair(neighbour.rows.size(), suspect.rows.size()), std::pair(2UL, 4UL));
  bench.Run(1);
  EXPECT_EQ(std::pair(neighbour.rows.size(), suspect.rows.size()), std::pair(3UL, 5UL));
}

TEST(Scheduler, SuspectsSharePassesWithinTheirGroupAndTheRouterIsToldWho) {
  Bench bench;
  const Bench::Request& neighbour = bench.Start(Opening({1}, 50, 99));
  bench.Run(1);
  EXPECT_TRUE(neighbour.in_passes);
  std::vector<const Bench::Request*> all = {&neighbour};
  for (const int group : {7, 7, 8}) {
    v1::OpenOrder open = Opening({2, 3}, 9);
    open.set_alone_until(2);
    open.set_suspect_group(group);
    all.push_back(&bench.Start(open));
  }
  using Seen = std::vector<std::pair<size_t, bool>>;  // Rows, and whether it is in the passes.
  const auto after = [&](int steps) {
    bench.Run(steps);
    Seen seen;
    for (const auto* request : all) seen.emplace_back(request->rows.size(), request->in_passes);
    return seen;
  };
  EXPECT_EQ(after(2), (Seen{{1, false}, {2, true}, {2, true}, {0, false}}));
  EXPECT_EQ(after(2), (Seen{{1, false}, {2, false}, {2, false}, {2, true}}));
  EXPECT_EQ(after(1), (Seen{{2, true}, {3, true}, {3, true}, {3, true}}));
}

TEST(Scheduler, AWaitingSequenceIsNotInThePasses) {
  Bench bench({.max_batch_tokens = 4});
  const Bench::Request& first = bench.Start(Opening(std::vector<TokenId>(40, 1), 1, 9));
  const Bench::Request& second = bench.Start(Opening(std::vector<TokenId>(40, 2), 1));
  bench.Run(3);
  EXPECT_EQ(std::pair(first.in_passes, second.in_passes), std::pair(true, false));
}

// What a key's batch uses up: the rows for prompts, those for streams, the cache or the states.
struct Crowding {
  std::optional<EngineLimits> limits;  // Unset for a model with few slots of fixed state.
  int prompt_tokens;
  int output_tokens;
};

TEST(Scheduler, AnotherKeyIsServedBesideABatch) {
  for (const auto& [limits, prompt_tokens, output_tokens] : {
           Crowding{EngineLimits{.max_batch_tokens = 32}, 24, 1},
           Crowding{EngineLimits{.cache_tokens = 4096, .max_batch_tokens = 8}, 1, 100},
           Crowding{EngineLimits{.cache_tokens = 256}, 17, 100},
           Crowding{std::nullopt, 2, 100},
       }) {
    SCOPED_TRACE(prompt_tokens);
    const auto engine = [&] {
      return limits ? Must(LoadTinyEngine({.limits = *limits})).engine
                    : LoadTinyConfig("kimi_linear", NewCpuBackend(Precision::kBFloat16, 1));
    };
    v1::OpenOrder small = Opening(std::vector<TokenId>(20, 9), 4);
    small.set_tenant("small");
    Bench calm(engine());
    const Bench::Request& alone = calm.Start(small);
    calm.Run();

    Bench bench(engine());
    for (int i = 0; i < 1000; ++i) {
      std::vector<TokenId> prompt(prompt_tokens, i % 50);
      prompt[0] = i / 50;
      v1::OpenOrder open = Opening(prompt, output_tokens, 99);
      open.set_tenant("batch");
      bench.Start(open);
    }
    bench.Run(12);
    const Bench::Request& beside = bench.Start(small);
    bench.Run(16);
    EXPECT_EQ(beside.rows, alone.rows);
    EXPECT_EQ(beside.drops, 0);
  }
}

TEST(Scheduler, KeysTakeTurnsAtPrompts) {
  Bench bench({.max_batch_tokens = 10});
  std::map<std::string, std::vector<const Bench::Request*>> requests;
  for (const auto& [key, age] : {std::pair("old", 99), {"young", 0}}) {
    for (int i = 0; i < 20; ++i) {
      v1::OpenOrder open = Opening(std::vector<TokenId>(10, i), 1, age);
      open.set_tenant(key);
      requests[key].push_back(&bench.Start(open));
    }
  }
  bench.Run(10);
  const auto done = [](const Bench::Request* request) { return !request->rows.empty(); };
  for (const auto& [key, own] : requests) EXPECT_EQ(std::ranges::count_if(own, done), 5) << key;
}

TEST(Scheduler, ReusesWholeBlocksButAlwaysComputesTheLastToken) {
  Bench bench;
  bench.Start(Opening(std::vector<TokenId>(40, 3), 1));
  bench.Run();
  for (const auto& [length, cached] : {std::pair(16, 0), {17, 16}, {32, 16}, {33, 32}, {60, 32}}) {
    const Bench::Request& request = bench.Start(Opening(std::vector<TokenId>(length, 3), 1));
    bench.Run();
    EXPECT_EQ(request.cached_tokens, cached) << length;
  }
}

TEST(Scheduler, APromptsBlocksAreSharedBeforeItEnds) {
  Bench bench({.max_batch_tokens = 5});
  std::vector<TokenId> prompt(100);
  for (size_t at = 0; at < prompt.size(); ++at) prompt[at] = at % 23;
  bench.Start(Opening(prompt, 1));
  bench.Run(14);
  EXPECT_EQ(bench.load().prefix_tokens, 64);
  prompt.resize(66);
  const Bench::Request& second = bench.Start(Opening(prompt, 1));
  bench.Run();
  EXPECT_EQ(second.cached_tokens, 64);
  EXPECT_EQ(second.rows, Alone(Opening(prompt, 1)));
  EXPECT_EQ(bench.load().prefix_tokens, 96);
}

TEST(Scheduler, PreemptsTheYoungestButAStalledOneFirst) {
  Bench bench({.cache_tokens = 96});
  v1::OpenOrder slow = Opening({1}, 90, 300);
  slow.mutable_step()->set_credit(20);
  const Bench::Request& stalled = bench.Start(slow);
  const Bench::Request& young = bench.Start(Opening({2}, 60, 100));
  const Bench::Request& old = bench.Start(Opening({3}, 60, 200));
  bench.Run(40);
  EXPECT_EQ(stalled.rows.size(), 20);
  EXPECT_EQ(std::tuple(stalled.drops, young.drops), std::tuple(1, 0));
  bench.Run();
  EXPECT_EQ(std::tuple(old.drops, young.drops), std::tuple(0, 1));
  EXPECT_EQ(young.rows.size(), 60);
}

TEST(Scheduler, ARowWaitsForItsMaskAndTheBatchDoesNot) {
  Bench bench;
  v1::OpenOrder open = Opening({1, 2}, 2);
  open.set_masked(true);
  const Bench::Request& masked = bench.Start(open);
  const Bench::Request& free = bench.Start(Opening({3}, 9));
  bench.Run();
  EXPECT_EQ(free.rows.size(), 9);
  EXPECT_EQ(masked.rows.size(), 0);

  v1::StepOrder step;
  step.add_masks()->set_words(MaskToWire(std::vector<uint32_t>(3, ~0U)));
  step.mutable_masks(0)->add_indices(0);
  step.add_masks()->set_words(MaskToWire(std::vector<uint32_t>{0, 0, 1 << 5}));
  step.mutable_masks(1)->add_indices(1);
  bench.Step(masked, step);
  bench.Run();
  ASSERT_EQ(masked.rows.size(), 2);
  EXPECT_EQ(masked.rows[0], Alone(Opening({1, 2}, 1))[0]);
  EXPECT_EQ(masked.open.committed(1), 69);
  EXPECT_TRUE(bench.idle());
}

TEST(Scheduler, ABadOrderFailsItsSequenceAlone) {
  Bench bench;
  v1::OpenOrder short_mask = Opening({1}, 5);
  short_mask.mutable_step()->add_masks()->set_words("abc");
  v1::OpenOrder late_score = Opening({1}, 5);
  late_score.set_score_from(2);
  const Bench::Request& good = bench.Start(Opening({1}, 5));
  for (const v1::OpenOrder& open : {Opening({}, 5), Opening({kTinyVocabulary}, 5),
                                    Opening({1}, kTinyContext), short_mask, late_score}) {
    const Bench::Request& bad = bench.Start(open);
    bench.Run(1);
    EXPECT_NE(bad.failure, "");
  }
  EXPECT_EQ(good.rows, Alone(Opening({1}, 5)));
  EXPECT_TRUE(bench.idle());
}

class Drafts : public testing::TestWithParam<std::string> {};

TEST_P(Drafts, EveryAcceptedLengthGivesThePlainRows) {
  constexpr int kLength = 15;
  Bench bench(LoadTinyConfig(GetParam(), NewCpuBackend(Precision::kBFloat16, 1)));
  v1::OpenOrder open = Opening({1, 2, 3}, 160);
  const Bench::Request& plain = bench.Start(open);
  bench.Run();
  open.set_speculation(v1::SPECULATION_ALWAYS);
  open.mutable_step()->set_credit(0);
  const Bench::Request& drafted = bench.Start(open);
  const Bench::Request& neighbour = bench.Start(Opening({1, 2, 3}, 160));
  bench.Run(1);
  for (int right = 0; right <= kLength; ++right) {
    const int first = drafted.rows.size();
    v1::StepOrder step = DraftOf(plain, first, kLength, right);
    step.mutable_draft()->set_matched(99);
    bench.Step(drafted, step);
    bench.Run(1);
    ASSERT_EQ(drafted.rows.size(), first + right + 1);
  }
  EXPECT_EQ(drafted.drafted, kLength * (kLength + 1));
  v1::StepOrder rest;
  rest.set_credit(160);
  bench.Step(drafted, rest);
  bench.Run();
  EXPECT_EQ(drafted.rows, plain.rows);
  EXPECT_EQ(neighbour.rows, plain.rows);
  EXPECT_TRUE(bench.idle());
}

INSTANTIATE_TEST_SUITE_P(Scheduler, Drafts, testing::ValuesIn(TinyConfigs()),
                         [](const auto& test) { return test.param; });

TEST(Scheduler, ALateDraftIsUsedOnlyIfItHasBeenRightSoFar) {
  Bench bench;
  v1::OpenOrder open = Opening({1}, 30);
  const Bench::Request& plain = bench.Start(open);
  bench.Run();
  open.set_speculation(v1::SPECULATION_ALWAYS);
  for (const auto& [right, rows] : {std::pair(1, 4), {8, 9}}) {
    const Bench::Request& request = bench.Start(open);
    bench.Run(3);
    bench.Step(request, DraftOf(plain, 0, 8, right));
    bench.Run(1);
    EXPECT_EQ(request.rows.size(), rows);
  }
}

TEST(Scheduler, SequencesDieWithTheirSession) {
  Bench bench({.cache_tokens = 64});
  for (int i = 0; i < 4; ++i) bench.Start(Opening(std::vector<TokenId>(20, i), 40));
  bench.Run(3);
  EXPECT_EQ(bench.load().waiting, 2);
  bench.EndSession();
  bench.Run(1);
  EXPECT_TRUE(bench.idle());
}

}  // namespace
}  // namespace tandem
