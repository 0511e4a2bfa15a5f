#include <gmock/gmock.h>

#include <barrier>
#include <random>
#include <thread>

#include "tests/engine/tiny_engine.h"
#include "tests/status_helpers.h"

namespace tandem {
namespace {

using testing::HasSubstr;
using Logits = std::vector<float>;

std::vector<TokenId> RandomTokens(std::mt19937& random, int count) {
  std::vector<TokenId> tokens(count);
  for (TokenId& token : tokens) token = random() % kTinyVocabulary;
  return tokens;
}

std::vector<Logits> DecodePlainly(Engine& engine, const std::vector<TokenId>& tokens) {
  const auto state = Must(engine.NewState());
  std::vector<Logits> rows(tokens.size());
  for (int at = 0; at < tokens.size(); ++at)
    rows[at] = Must(engine.ForwardToken(tokens[at], at, *state));
  return rows;
}

struct Track {
  std::unique_ptr<SequenceState> state;
  std::vector<TokenId> tokens;
  std::vector<Logits> logits;
};

// Replaces a track's state with one restored from some of its own blocks.
void Rewind(Engine& engine, Track& track, int blocks) {
  std::vector<std::unique_ptr<StateBlock>> owned;
  std::vector<const StateBlock*> chain;
  for (int index = 0; index < blocks; ++index) {
    chain.push_back(owned.emplace_back(engine.Snapshot(*track.state, index)).get());
    ASSERT_TRUE(chain.back()->in_use());
  }
  track.state = Must(engine.NewState());
  for (const StateBlock* block : chain) ASSERT_FALSE(block->in_use());
  ASSERT_TRUE(engine.Restore(*track.state, chain).ok());
  track.tokens.resize(blocks * engine.info().block_tokens);
  track.logits.resize(track.tokens.size());
}

TEST(Engine, AnyMixOfChunksDraftsAndRestoresEqualsPlainDecoding) {
  const auto engine = Must(LoadTinyEngine()).engine;
  std::mt19937 random(1);
  std::vector<Track> tracks(4);
  for (Track& track : tracks) track.state = Must(engine->NewState());
  for (int pass = 0; pass < 200; ++pass) {
    StackedStep step;
    for (Track& track : tracks) {
      if (track.tokens.size() > kTinyContext - 30) {
        ASSERT_EQ(track.logits, DecodePlainly(*engine, track.tokens));
        Rewind(*engine, track, random() % 17);
      }
      const int rows = random() % 2 == 0 ? 1 : 1 + random() % 20;
      const bool decodes = rows == 1;
      step.groups.push_back({decodes ? RowState::kPerSequence : RowState::kShared,
                             {track.state.get()},
                             RandomTokens(random, rows),
                             decodes ? 0 : static_cast<int>(random() % (rows + 1))});
      for (int row = 0; row < rows; ++row) step.logit_rows.push_back(step.logit_rows.size());
    }
    const Tensor logits = Must(engine->Forward(step)).logits;
    int first_row = 0;
    for (size_t i = 0; i < tracks.size(); ++i) {
      const RowGroup& group = step.groups[i];
      const int kept = random() % (group.tentative_rows + 1);
      ASSERT_TRUE(engine->Commit(*tracks[i].state, kept).ok());
      for (int row = 0; row < group.tokens.size() - group.tentative_rows + kept; ++row) {
        tracks[i].tokens.push_back(group.tokens[row]);
        tracks[i].logits.push_back(
            Must(engine->backend().Download(logits.Rows(first_row + row, 1))));
      }
      ASSERT_EQ(tracks[i].state->length(), tracks[i].tokens.size());
      first_row += group.tokens.size();
    }
  }
  for (const Track& track : tracks) EXPECT_EQ(track.logits, DecodePlainly(*engine, track.tokens));
  tracks.clear();
  EXPECT_EQ(engine->free_tokens(), engine->info().cache_tokens);
}

TEST(Engine, TapsEachLayerThatIsAskedFor) {
  const auto engine = Must(LoadTinyEngine()).engine;
  const auto tap = [&](const std::vector<int>& layers) {
    const auto state = Must(engine->NewState());
    const StackedStep step = {.groups = {{RowState::kShared, {state.get()}, {1, 2, 3}}},
                              .tap_layers = layers};
    const StepOutputs outputs = Must(engine->Forward(step));
    std::vector<Logits> taps(outputs.taps.size());
    for (size_t i = 0; i < taps.size(); ++i)
      taps[i] = Must(engine->backend().Download(outputs.taps[i]));
    return taps;
  };
  const std::vector<Logits> both = tap({1, 0});
  EXPECT_EQ(both[0].size(), 3 * kTinyWidth);
  EXPECT_NE(both[0], both[1]);
  EXPECT_EQ(tap({0})[0], both[1]);
}

TEST(Engine, RefusesBadStepsAndAdvancesNothing) {
  const auto engine = Must(LoadTinyEngine({.limits = {40, 32, 64}})).engine;
  const auto state = Must(engine->NewState());
  SequenceState* one = state.get();
  const auto error = [&](const RowGroup& group, const std::vector<int>& logit_rows = {}) {
    return ErrorOf(engine->Forward({.groups = {group}, .logit_rows = logit_rows}));
  };
  const auto zeros = [](int count) { return std::vector<TokenId>(count); };
  EXPECT_THAT(error({RowState::kShared, {one}, {1, 70}}), HasSubstr("token 70"));
  EXPECT_THAT(error({RowState::kShared, {one}, {1}}, {1}), HasSubstr("logit row 1"));
  EXPECT_THAT(error({RowState::kShared, {one}, {1}, 2}), HasSubstr("tentative"));
  EXPECT_THAT(error({RowState::kPerSequence, {one}, {1, 2}}), HasSubstr("2 rows and 1 states"));
  EXPECT_THAT(error({RowState::kPerSequence, {one, one}, {1, 2}}), HasSubstr("twice"));
  EXPECT_THAT(error({RowState::kShared, {one}, zeros(65)}), HasSubstr("1 to 64"));
  EXPECT_THAT(error({RowState::kShared, {one}, zeros(41)}), HasSubstr("the context is 40"));
  EXPECT_THAT(error({RowState::kShared, {one}, zeros(33)}), HasSubstr("the cache is full"));
  EXPECT_THAT(ErrorOf(engine->ForwardToken(1, 5, *one)), HasSubstr("position is 5"));
  EXPECT_EQ(one->length(), 0);

  EXPECT_EQ(error({RowState::kShared, {one}, {1, 2}, 1}), "");
  EXPECT_THAT(error({RowState::kShared, {one}, {3}}), HasSubstr("awaits Commit"));
  EXPECT_THAT(ErrorOf(engine->Commit(*one, 2)), HasSubstr("cannot keep 2 of 1"));
}

TEST(Engine, BoundsTheCacheByFreeMemory) {
  EXPECT_EQ(Must(LoadTinyEngine()).engine->info().cache_tokens, 16 * kTinyContext);
  EXPECT_THAT(ErrorOf(LoadTinyEngine({.limits = {.cache_tokens = INT32_MAX - 16}})),
              HasSubstr("--cache-tokens"));
}

// Ranks that are threads of this process.
class ThreadRank : public Communicator {
 public:
  ThreadRank(int rank, std::vector<Tensor>& partials, std::barrier<>& barrier)
      : rank_(rank), partials_(partials), barrier_(barrier) {}

  int rank() const override { return rank_; }
  int size() const override { return partials_.size(); }
  absl::Status AddPartials(Backend& backend, Tensor partial, Tensor sum) override {
    partials_[rank_] = partial;
    barrier_.arrive_and_wait();
    for (const Tensor& each : partials_) backend.Add(each, sum);
    barrier_.arrive_and_wait();
    return absl::OkStatus();
  }

 private:
  int rank_;
  std::vector<Tensor>& partials_;
  std::barrier<>& barrier_;
};

TEST(Engine, ShardsAddUpToTheWholeModel) {
  const auto last_logits = [](const LoadOptions& options) {
    const auto engine = Must(LoadTinyEngine(options, Precision::kFloat32)).engine;
    return DecodePlainly(*engine, {5, 9, 2, 44, 17}).back();
  };
  for (const int size : {2, 4}) {
    std::vector<Tensor> partials(size);
    std::barrier barrier(size);
    std::vector<Logits> results(size);
    std::vector<std::jthread> threads(size);
    for (int rank = 0; rank < size; ++rank) {
      threads[rank] = std::jthread([&, rank] {
        results[rank] =
            last_logits({.ranks = std::make_shared<ThreadRank>(rank, partials, barrier)});
      });
    }
    threads.clear();
    EXPECT_THAT(results[0], testing::Pointwise(testing::FloatNear(1e-4), last_logits({})));
    EXPECT_THAT(results, testing::Each(results[0]));
  }
}

}  // namespace
}  // namespace tandem
