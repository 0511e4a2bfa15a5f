#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <future>
#include <numeric>
#include <thread>

#include "proto/model_files/model_identity.h"
#include "tandem/v1/ranks.pb.h"
#include "tests/engine/random_adapter.h"
#include "tests/engine/tiny_engine.h"
#include "tests/ranks/thread_group.h"
#include "tests/status_helpers.h"
#include "worker/ranks/rank_group.h"
#include "worker/ranks/step_relay.h"

namespace tandem {
namespace {

using testing::HasSubstr;

void OnEachTransport(GroupOptions options, const std::function<void(Rank&)>& body) {
  for (const bool shares_memory : {true, false}) {
    options.shares_memory = shares_memory;
    OnEachRank(options, body);
  }
}

// Every value is its own index. Each rank is given its share, apart or at the start of the whole.
void CheckJoin(Rank& own, int rows, int columns, bool on_leader_only) {
  const Slice share = own.ranks->Cover(columns);
  std::vector<float> values(rows * columns + 1, -7);
  std::vector<float> apart(rows * share.count);
  float* mine = on_leader_only ? values.data() : apart.data();
  for (int i = 0; i < rows * share.count; ++i) {
    const int row = i / share.count;
    mine[i] = row * columns + share.first + i % share.count;
  }
  const Tensor whole = {values.data(), rows, columns};
  ASSERT_EQ(
      ErrorOf(on_leader_only ? own.ranks->JoinOnLeader(own.backend, whole)
                             : own.ranks->Join(own.backend, {mine, rows, share.count}, whole)),
      "");
  if (on_leader_only && own.ranks->rank() > 0) return;
  std::vector<float> expected(values.size(), -7);
  std::iota(expected.begin(), expected.end() - 1, 0);
  EXPECT_TRUE(values == expected) << rows << " by " << columns;
}

TEST(CommunicatorTest, JoinsColumnsThatDivideOrNot) {
  for (const int size : {2, 3, 4, 5}) {
    OnEachTransport({size, /*buffer=*/600}, [](Rank& own) {
      for (const int columns : {1, 5, 70, 120, 301, 600}) {
        for (const int rows : {1, 2, 23}) {
          CheckJoin(own, rows, columns, /*on_leader_only=*/false);
          CheckJoin(own, rows, columns, /*on_leader_only=*/true);
        }
      }
      EXPECT_THAT(ErrorOf(own.ranks->JoinOnLeader(own.backend, {nullptr, 1, 601})),
                  HasSubstr("the most is 600"));
    });
  }
}

TEST(CommunicatorTest, JoinsMoreThanSocketsHold) {
  OnEachTransport({}, [](Rank& own) { CheckJoin(own, 1025, 4096, /*on_leader_only=*/false); });
}

TEST(CommunicatorTest, MergesTheBitsOfEachValuesOwner) {
  // Counting up from here gives -0, which adding zeros would change, and then subnormals.
  constexpr uint32_t kFirstBits = 0x80000000;
  OnEachTransport({3, /*buffer=*/512}, [](Rank& own) {
    for (const int count : {1, 170, 1001}) {
      std::vector<float> values(count);
      for (int i = own.ranks->rank(); i < count; i += 3) {
        values[i] = std::bit_cast<float>(kFirstBits + i);
      }
      ASSERT_EQ(ErrorOf(own.ranks->Merge(own.backend, {values.data(), 1, count})), "");
      for (int i = 0; i < count; ++i) ASSERT_EQ(std::bit_cast<uint32_t>(values[i]), kFirstBits + i);
    }
  });
}

TEST(CommunicatorTest, CopiesTheLeadersBits) {
  // Counting up from here gives signalling NaNs, which any arithmetic would change.
  constexpr uint32_t kFirstBits = 0x7f800001;
  OnEachTransport({3, /*buffer=*/512}, [](Rank& own) {
    for (const int count : {1, 160, 512}) {
      std::vector<float> values(count);
      for (int i = 0; i < count; ++i) {
        values[i] = own.ranks->rank() == 0 ? std::bit_cast<float>(kFirstBits + i) : 1;
      }
      ASSERT_EQ(ErrorOf(own.ranks->CopyFromLeader(own.backend, {values.data(), 1, count})), "");
      for (int i = 0; i < count; ++i) ASSERT_EQ(std::bit_cast<uint32_t>(values[i]), kFirstBits + i);
    }
  });
}

TEST(RankGroupTest, WaitsForASlowRankButNotForAStuckOne) {
  OnEachTransport({.timeout = 500ms}, [](Rank& own) {
    float value = 2.0F * own.ranks->rank();
    if (own.ranks->rank() == 1) std::this_thread::sleep_for(1000ms);
    ASSERT_EQ(ErrorOf(own.ranks->Merge(own.backend, {&value, 1, 1})), "");
    EXPECT_EQ(value, 2);
    EXPECT_TRUE(own.group.Intact());
    if (own.ranks->rank() == 0) {
      EXPECT_NE(ErrorOf(own.ranks->Merge(own.backend, {&value, 1, 1})), "");
    }
    EXPECT_THAT(ErrorOf(own.group.AwaitEnd()), HasSubstr("rank 1 kept a pass waiting"));
    EXPECT_FALSE(own.group.Intact());
  });
}

TEST(RankGroupTest, OneFailureFreesEveryRankAndTellsItWhy) {
  OnEachTransport({.size = 4}, [](Rank& own) {
    own.group.Exchange("all have connected").IgnoreError();
    float value = 1;
    if (own.ranks->rank() == 2) {
      own.group.Fail(absl::InternalError("no disk"));
    } else {
      EXPECT_NE(ErrorOf(own.ranks->Merge(own.backend, {&value, 1, 1})), "");
    }
    EXPECT_THAT(ErrorOf(own.group.AwaitEnd()), HasSubstr("no disk"));
  });
}

TEST(RankGroupTest, WorkArrivesInOrderEvenIfSocketsCannotHoldIt) {
  const std::vector<std::string> sent = {"first", "", std::string(1 << 24, 'x'), "last"};
  OnEachRank({.size = 3}, [&](Rank& own) {
    for (const std::string& work : sent) {
      if (own.group.rank() == 0) {
        EXPECT_EQ(ErrorOf(own.group.SendWork(work)), "");
      } else {
        EXPECT_TRUE(Must(own.group.ReceiveWork()) == work);
      }
    }
  });
}

TEST(RankGroupTest, PostedWorkHoldsUpOnlyThoseWhoAwaitIt) {
  const std::string large(1 << 24, 'x');
  std::promise<void> posted;
  OnEachRank({}, [&](Rank& own) {
    if (own.group.rank() == 1) {
      posted.get_future().wait();
      EXPECT_EQ(Must(own.group.ReceiveWork()), "first");
      EXPECT_TRUE(Must(own.group.ReceiveWork()) == large);
      return;
    }
    const uint64_t first = Must(own.group.PostWork("first"));
    const uint64_t second = Must(own.group.PostWork(large));
    EXPECT_EQ(ErrorOf(own.group.AwaitSent(first)), "");
    posted.set_value();
    EXPECT_EQ(ErrorOf(own.group.AwaitSent(second)), "");
  });
}

TEST(RankGroupTest, AwaitWorkEndsWithWorkOrTheGroupOrItsLimit) {
  OnEachRank({}, [](Rank& own) {
    if (own.group.rank() == 0) {
      Must(own.group.Exchange("no work so far"));
      EXPECT_EQ(ErrorOf(own.group.SendWork("a step")), "");
      Must(own.group.Exchange("received"));
      own.group.Stop();
      return;
    }
    EXPECT_FALSE(own.group.AwaitWork(0ms));
    EXPECT_FALSE(own.group.AwaitWork(5ms));
    Must(own.group.Exchange("no work so far"));
    EXPECT_TRUE(own.group.AwaitWork(60'000ms));
    EXPECT_TRUE(own.group.AwaitWork(0ms));
    EXPECT_EQ(Must(own.group.ReceiveWork()), "a step");
    own.group.Exchange("received").IgnoreError();
    EXPECT_TRUE(own.group.AwaitWork(60'000ms));
    EXPECT_EQ(own.group.ReceiveWork().status(), absl::CancelledError("rank 0 was stopped"));
  });
}

TEST(RankGroupTest, AMessageOfTheWrongKindEndsTheGroup) {
  OnEachRank({}, [](Rank& own) {
    if (own.group.rank() == 0) {
      own.group.SendWork("a step").IgnoreError();
    } else {
      EXPECT_NE(ErrorOf(own.group.Exchange("a value")), "");
    }
    EXPECT_THAT(ErrorOf(own.group.AwaitEnd()), HasSubstr("rank 0 is out of step"));
  });
}

TEST(RankGroupTest, TheLeaderIsNotIntactOnceAFollowerHasFailed) {
  std::promise<void> failed;
  OnEachRank({}, [&](Rank& own) {
    own.group.Exchange("all have connected").IgnoreError();
    if (own.group.rank() == 1) {
      own.group.Fail(absl::InternalError("no disk"));
      failed.set_value();
    } else {
      failed.get_future().wait();
      EXPECT_FALSE(own.group.Intact());
    }
  });
}

absl::Status OnTinyLeader(GroupOptions shape,
                          const std::function<void(Engine&, RankGroup&)>& body) {
  const auto load = [](const std::shared_ptr<Communicator>& ranks) {
    return Must(LoadTinyEngine({.limits = {.cache_tokens = 512}, .ranks = ranks},
                               Precision::kFloat32))
        .engine;
  };
  return OnLeader(
      shape, [&](Rank& own) { return load(own.ranks); },
      [&](std::unique_ptr<Engine> engine, RankGroup& group) { body(*engine, group); });
}

std::vector<float> LastLogits(Engine& engine, SequenceState& state, std::vector<TokenId> tokens,
                              int tentative_rows = 0) {
  const int last = tokens.size() - 1;
  const StackedStep step = {
      .groups = {{RowState::kShared, {&state}, std::move(tokens), tentative_rows}},
      .logit_rows = {last}};
  return Must(engine.backend().Download(Must(engine.Forward(step)).logits));
}

// Reaches one position by way of every call of the interface, and plainly.
void CheckDetours(Engine& engine, const std::vector<float>& of_one_rank,
                  const std::vector<TokenId>& text) {
  const std::vector<float> plain = LastLogits(engine, *Must(engine.NewState()), text);
  EXPECT_EQ(plain, of_one_rank);

  std::unique_ptr<SequenceState> first = Must(engine.NewState());
  EXPECT_FALSE(engine.cache().Reserve(*first, 9999));
  EXPECT_TRUE(engine.cache().Reserve(*first, 100));
  std::vector<TokenId> guess(text.begin(), text.begin() + 34);
  guess.insert(guess.end(), {1, 2, 3});
  LastLogits(engine, *first, guess, /*tentative_rows=*/7);
  EXPECT_NE(ErrorOf(engine.cache().Commit(*first, 8)), "");
  EXPECT_EQ(ErrorOf(engine.cache().Commit(*first, 4)), "");
  EXPECT_THAT(ErrorOf(engine.ForwardToken(kTinyVocabulary, 34, *first)), HasSubstr("outside"));
  EXPECT_EQ(LastLogits(engine, *first, {text.begin() + 34, text.end()}), plain);

  std::array blocks = {engine.cache().Share(*first, 0), engine.cache().Share(*first, 1)};
  first = nullptr;
  const std::unique_ptr<SequenceState> second = Must(engine.NewState());
  const std::array<const StateBlock*, 2> prefix = {blocks[0].get(), blocks[1].get()};
  EXPECT_EQ(ErrorOf(engine.cache().Restore(*second, prefix)), "");
  EXPECT_TRUE(blocks[1]->in_use());
  blocks = {};
  EXPECT_EQ(LastLogits(engine, *second, {text.begin() + 32, text.end()}), plain);

  // Only the leader draws, and any rank's share of the embedding may hold the winner.
  for (const TokenId token : {1, kTinyVocabulary - 1}) {
    const SamplingSettings forced = {.temperature = 0, .logit_bias = {{token, 100}}};
    const std::array states = {Must(engine.NewState()), Must(engine.NewState())};
    const StackedStep start = {
        {{RowState::kPerSequence, {states[0].get(), states[1].get()}, {5, 5}}}, {0}};
    const Tensor logits = Must(engine.Forward(start)).logits;
    const PendingRows pending =
        engine.StartLogits({&logits, 1}, std::array{RowJob{.settings = &forced}});
    EXPECT_EQ(LastLogits(engine, *states[0], {WinnerOf(0)}),
              LastLogits(engine, *states[1], {token}));
  }
}

TEST(StepRelayTest, TheOtherRanksFollowEveryUseOfTheEngine) {
  std::vector<TokenId> text(kTinyVocabulary);
  std::iota(text.begin(), text.end(), 0);
  const LoadedEngine alone = Must(LoadTinyEngine({}, Precision::kFloat32));
  const std::vector<float> logits =
      LastLogits(*alone.engine, *Must(alone.engine->NewState()), text);
  for (const int size : {2, 4}) {
    const absl::Status end = OnTinyLeader(
        {size}, [&](Engine& leader, RankGroup& /*group*/) { CheckDetours(leader, logits, text); });
    EXPECT_EQ(end, absl::CancelledError("rank 0 was stopped"));
  }
}

TEST(StepRelayTest, TheOtherRanksFollowAdaptersAndNewWeights) {
  const TemporaryFolder update;
  const TemporaryFolder empty;
  WriteTinyModel(update, /*seed=*/2);
  const auto hash = [&]() -> absl::StatusOr<std::string> {
    return Must(ModelIdentity::Of(update.path())).weights;
  };
  const auto use = [&](Engine& engine) {
    std::vector<std::vector<float>> results;
    const auto note = [&](AdapterId id) {
      results.push_back(LastLogits(engine, *Must(engine.NewState(id)), {1, 2, 3, 4, 5}));
    };
    LoraAdapter misshapen = RandomAdapter(engine, 2, 1);
    misshapen.modules.back().b.resize(2);
    EXPECT_THAT(ErrorOf(engine.LoadAdapter(misshapen)), HasSubstr("for another base"));
    const AdapterId first = Must(engine.LoadAdapter(RandomAdapter(engine, 5, 1)));
    const AdapterId second = Must(engine.LoadAdapter(RandomAdapter(engine, 20, 2, /*step=*/2)));
    note(first);
    EXPECT_EQ(ErrorOf(engine.UnloadAdapter(first)), "");
    EXPECT_NE(ErrorOf(engine.ReplaceWeights(empty.path(), hash)), "");
    if (engine.runner().ranks()->size() * engine.info().stages > 1) {
      EXPECT_THAT(
          ErrorOf(engine.ReplaceWeights(update.path(), [] { return std::string("other"); })),
          HasSubstr("rank 1 has other weights"));
    }
    note(second);
    const std::string numeric_class = Must(engine.ReplaceWeights(update.path(), hash));
    note(second);
    note(kNoAdapter);
    return std::pair(results, numeric_class);
  };
  const auto expected = use(*Must(LoadTinyEngine({}, Precision::kFloat32)).engine);
  for (const GroupOptions& shape :
       std::vector<GroupOptions>{{2}, {4}, {.stages = 2}, {.size = 4, .stages = 2}}) {
    const absl::Status end = OnTinyLeader(
        shape, [&](Engine& leader, RankGroup& /*group*/) { EXPECT_EQ(use(leader), expected); });
    EXPECT_EQ(end, absl::CancelledError("rank 0 was stopped"));
  }
}

TEST(StepRelayTest, AStepArrivesWhole) {
  const StepRows rows = {{{2, 17, {kNoPage, 3}, 4, 1, 9}, {1, 0, {5}}}, {1}, 6};
  const Step step = {.replays = {{{{1, 2}}, rows}, {}},
                     .copies = {{3, 4}, {5, 6}},
                     .rows = rows,
                     .tokens = {7, WinnerOf(2), 0},
                     .logit_rows = {2},
                     .drafts = true,
                     .shows_experts = true};
  v1::RankWork work;
  ASSERT_TRUE(work.ParseFromString(EncodeStep(step)));
  EXPECT_TRUE(DecodeStep(work.step()) == step);
}

TEST(StepRelayTest, ARankRefusesAStepThatLeavesItsMemory) {
  const auto refusal = [](const std::function<void(Step&)>& spoil) {
    Step step = {.rows = {{{.rows = 1, .pages = {0}}}}, .tokens = {0}};
    spoil(step);
    return ErrorOf(OnTinyLeader({}, [&](Engine& /*leader*/, RankGroup& group) {
      group.SendWork(EncodeStep(step)).IgnoreError();
      group.AwaitEnd().IgnoreError();
    }));
  };
  EXPECT_THAT(refusal([](Step& step) { step.rows.ranges[0].pages = {32}; }),
              HasSubstr("a page is 32; it must be from 0 to 31"));
  EXPECT_THAT(refusal([](Step& step) { step.rows.ranges[0].first_position = 16; }),
              HasSubstr("a position is 16"));
  EXPECT_THAT(refusal([](Step& step) { step.tokens = {0, 0}; }), HasSubstr("count of tokens is 2"));
  EXPECT_THAT(refusal([](Step& step) { step.copies = {{0, 1}}; }), HasSubstr("a slot is 0"));
  EXPECT_THAT(refusal([](Step& step) { step.rows.ranges[0].adapter = 1; }),
              HasSubstr("adapter 1 is not loaded"));
  EXPECT_THAT(refusal([](Step& step) { step.drafts = true; }), HasSubstr("a draft's rows"));
}

}  // namespace
}  // namespace tandem
