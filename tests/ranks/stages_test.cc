// Pipeline stages: the engine at every cut, and the scheduler with several passes in flight.

#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <random>

#include "engine/loaded_model.h"
#include "engine/parallel/stage.h"
#include "tests/engine/random_mixes.h"
#include "tests/ranks/thread_group.h"
#include "tests/worker/bench.h"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::vector<int> Cuts(const std::vector<uint64_t>& layer_bytes, int stages,
                      uint64_t embedding_bytes = 0) {
  std::vector<int> cuts;
  for (const Stage& stage : BalanceStages(layer_bytes, embedding_bytes, stages)) {
    cuts.push_back(stage.first_layer);
  }
  return cuts;
}

TEST(BalanceStages, EvensOutBytesAndNotLayers) {
  EXPECT_THAT(Cuts({5, 5, 5, 5, 5, 5}, 3), ElementsAre(0, 2, 4));
  EXPECT_THAT(Cuts({1, 1, 1, 9, 6, 6}, 2), ElementsAre(0, 4));
  EXPECT_THAT(Cuts({1, 1, 1, 1, 100}, 3), ElementsAre(0, 2, 4));
  EXPECT_THAT(Cuts({100, 1, 1}, 3), ElementsAre(0, 1, 2));
}

TEST(BalanceStages, GivesTheHeadsStageFewerLayersThanTheEmbeddings) {
  const auto cuts = [](uint64_t table) {
    std::vector<uint64_t> bytes(32, 10);
    bytes.front() += table;
    bytes.back() += table;
    return Cuts(bytes, 2, table);
  };
  EXPECT_THAT(cuts(10), ElementsAre(0, 16));
  EXPECT_THAT(cuts(40), ElementsAre(0, 17));
  // Half of this table is 16 layers, but a tenth of a stage's share is under 5.
  EXPECT_THAT(cuts(320), ElementsAre(0, 18));
}

std::unique_ptr<Engine> LoadAlone(const std::string& config,
                                  const EngineLimits& limits = kTinyLimits) {
  return LoadTinyConfig(config, NewCpuBackend(Precision::kFloat32, 1), limits);
}

// Gives `body` the leader's engine. Empty `stages` are two, balanced.
void OnStages(const std::string& config, const std::vector<Stage>& stages, int stage_size,
              const EngineLimits& limits,
              const std::function<void(std::unique_ptr<Engine>)>& body) {
  const int count = std::max<int>(stages.size(), 2);
  const auto load = [&](Rank& own) {
    return LoadTinyConfigWith(config, own.shared_backend,
                              {.limits = limits, .ranks = own.ranks, .stages = stages});
  };
  const absl::Status end =
      OnLeader({.size = count * stage_size, .buffer = 1 << 16, .stages = count}, load,
               [&](std::unique_ptr<Engine> engine, RankGroup&) { body(std::move(engine)); });
  EXPECT_EQ(end, absl::CancelledError("rank 0 was stopped"));
}

// A cut before every layer where there may be one.
std::vector<Stage> MostStages(Engine& engine) {
  std::vector<Stage> stages(engine.runner().model().model->last_cut() + 1);
  for (int layer = 1; layer < std::ssize(stages); ++layer) {
    stages[layer - 1].end_layer = stages[layer].first_layer = layer;
  }
  return stages;
}

// The configs with fixed state, windows, shared selections, deeper residuals or a drafter.
std::vector<std::string> ConfigsThatCarryMore() {
  return {"deepseek_v4_short_rings",
          "glm",
          "glm_mtp",
          "kimi_k3",
          "kimi_linear",
          "llama",
          "qwen3_5",
          "some_windows"};
}

class Stages : public testing::TestWithParam<std::string> {};

TEST_P(Stages, RandomMixesGiveOneRanksLogitsAndDrafts) {
  const std::vector<Stage> finest = MostStages(*LoadAlone(GetParam()));
  for (const auto& [stages, stage_size] :
       {std::pair(finest, 1), std::pair(std::vector<Stage>(), 2)}) {
    OnStages(GetParam(), stages, stage_size, kTinyLimits, [&](std::unique_ptr<Engine> engine) {
      CheckRandomMixes(*engine, *LoadAlone(GetParam()), /*passes=*/12);
    });
  }
}

// Prompts that share a prefix and come one by one, of which some are closed early, in a cache that
// holds few of them. Returns the rows of those that run to their end.
std::vector<std::vector<std::string>> RunCrowd(std::unique_ptr<Engine> engine, bool has_experts) {
  std::mt19937 random(1);
  std::vector<TokenId> text(150);
  for (TokenId& token : text) token = random() % 50;
  Bench bench(std::move(engine));
  std::vector<const Bench::Request*> requests;
  for (int i = 0; i < 9; ++i) {
    std::vector<TokenId> prompt(text.begin(), text.begin() + (i % 3 == 0 ? 140 : 5 + 9 * i));
    prompt.push_back(i);
    v1::OpenOrder open = Opening(prompt, 20);
    if (i % 2 == 0) open.set_speculation(v1::SPECULATION_AUTO);
    if (i == 4) open.set_score_from(1);
    if (i == 0 && has_experts) open.set_experts_from(0);
    const Bench::Request& closed = bench.Start(Opening({1, 2, i}, 30));
    requests.push_back(&bench.Start(open));
    bench.Run(2 + i % 3);
    bench.Close(closed);
  }
  bench.Run();
  EXPECT_TRUE(bench.idle());
  EXPECT_TRUE(std::ranges::any_of(requests, &Bench::Request::cached_tokens));
  std::vector<std::vector<std::string>> rows(requests.size());
  std::ranges::transform(requests, rows.begin(), &Bench::Request::rows);
  return rows;
}

TEST_P(Stages, ACrowdInFlightGetsOneRanksRows) {
  std::unique_ptr<Engine> alone = LoadAlone(GetParam());
  const std::vector<Stage> finest = MostStages(*alone);
  const bool has_experts = alone->info().experts.columns() > 0;
  const auto expected = RunCrowd(std::move(alone), has_experts);
  ASSERT_EQ(expected.back().size(), 20);
  const EngineLimits tight = {.cache_tokens = 640, .max_batch_tokens = 64, .max_sequences = 4};
  OnStages(GetParam(), finest, 1, tight, [&](std::unique_ptr<Engine> engine) {
    EXPECT_EQ(RunCrowd(std::move(engine), has_experts), expected);
  });
}

INSTANTIATE_TEST_SUITE_P(Pipeline, Stages, testing::ValuesIn(ConfigsThatCarryMore()),
                         [](const auto& test) { return test.param; });

TEST(Pipeline, StreamsAndPromptsAreSharedOutAmongThePassesInFlight) {
  OnStages("mixtral", {}, 1, {.max_batch_tokens = 64}, [](std::unique_ptr<Engine> engine) {
    Bench bench(std::move(engine));
    std::vector<const Bench::Request*> streams(6);
    for (auto& stream : streams) stream = &bench.Start(Opening({1}, 30));
    const auto count_rows = [&] {
      size_t rows = 0;
      for (const Bench::Request* stream : streams) rows += stream->rows.size();
      return rows;
    };
    bench.Run(6);
    for (int step = 0; step < 10; ++step) {
      const size_t rows = count_rows();
      const uint64_t passes = bench.load().passes;
      bench.Run(1);
      EXPECT_EQ(count_rows() - rows, 3);
      EXPECT_EQ(bench.load().passes - passes, 1);
    }
    bench.Run();

    // Its second chunk starts before the first is done, and one pass could have held both.
    const uint64_t passes = bench.load().passes;
    const Bench::Request& prompt = bench.Start(Opening(std::vector<TokenId>(32, 7), 1));
    bench.Run(2);
    EXPECT_EQ(bench.load().passes - passes, 2);
    EXPECT_EQ(prompt.rows.size(), 0);
    bench.Run(1);
    EXPECT_EQ(prompt.rows.size(), 1);
  });
}

TEST(Pipeline, ASuspectsPassIsTheOnlyOneInFlight) {
  OnStages("mixtral", {}, 1, {}, [](std::unique_ptr<Engine> engine) {
    Bench bench(std::move(engine));
    const std::array others = {&bench.Start(Opening({1}, 40)), &bench.Start(Opening({2}, 40))};
    bench.Run(5);
    v1::OpenOrder open = Opening({3}, 10);
    open.set_alone_until(4);
    const Bench::Request& suspect = bench.Start(open);
    for (int step = 0; suspect.rows.size() < 4; ++step) {
      ASSERT_LT(step, 10);
      bench.Run(1);
      if (suspect.rows.empty()) continue;
      EXPECT_FALSE(others[0]->in_passes || others[1]->in_passes);
    }
    bench.Run();
    EXPECT_EQ(others[1]->rows.size(), 40);
  });
}

TEST(Pipeline, OnlyStartAndFinishWorkWhilePassesAreInFlight) {
  OnStages("llama", {}, 1, kTinyLimits, [](std::unique_ptr<Engine> engine) {
    const std::unique_ptr<SequenceState> state = Must(engine->NewState());
    const auto step = [&](TokenId token) {
      return StackedStep{{{RowState::kShared, {state.get()}, {token}}}, {0}};
    };
    EXPECT_THAT(ErrorOf(engine->Finish()), HasSubstr("no pass is in flight"));
    const std::unique_ptr<Engine> alone = LoadAlone("llama");
    const std::unique_ptr<SequenceState> plain = Must(alone->NewState());
    for (const TokenId token : {0, 1, 2}) ASSERT_EQ(ErrorOf(engine->Start(step(token))), "");
    EXPECT_THAT(ErrorOf(engine->Forward(step(3))), HasSubstr("must be finished first"));
    EXPECT_THAT(ErrorOf(engine->Draft(std::array{DraftRequest{state.get()}})),
                HasSubstr("must be finished first"));
    for (const TokenId token : {0, 1, 2}) {
      EXPECT_EQ(Must(engine->backend().Download(Must(engine->Finish()).logits)),
                Must(alone->ForwardToken(token, token, *plain)));
    }
  });
}

TEST(Pipeline, WaitsForAStageThatWorksButNotForOneThatIsStuck) {
  OnEachRank({.timeout = 300ms, .stages = 2}, [](Rank& own) {
    float value = 5;
    if (own.ranks->stage() == 0) {
      // For longer than the six timeouts that a silent stage is given.
      const auto end = std::chrono::steady_clock::now() + 2500ms;
      std::vector<float> zeros(1 << 10);
      while (std::chrono::steady_clock::now() < end) {
        own.backend.Add({zeros.data(), 1, 1 << 9}, {zeros.data() + (1 << 9), 1, 1 << 9});
        std::this_thread::sleep_for(10ms);
      }
      value = 7;
      EXPECT_EQ(ErrorOf(own.ranks->SendOn({&value, 1, 1})), "");
    } else {
      EXPECT_EQ(ErrorOf(own.ranks->Receive({&value, 1, 1})), "");
      EXPECT_EQ(value, 7);
      EXPECT_NE(ErrorOf(own.ranks->Receive({&value, 1, 1})), "");
    }
    EXPECT_THAT(ErrorOf(own.group.AwaitEnd()), HasSubstr("rank 1 kept a pass waiting"));
  });
}

}  // namespace
}  // namespace tandem
