#include <gmock/gmock.h>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/idle_backend.h"
#include "tests/engine/random_mixes.h"
#include "tests/engine/tiny_engine.h"
#include "tests/status_helpers.h"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class EachArchitecture : public testing::TestWithParam<std::string> {};

TEST_P(EachArchitecture, AnyMixOfChunksDraftsRestoresAndDropsEqualsPlainDecoding) {
  CheckRandomMixes(GetParam(), NewCpuBackend(Precision::kBFloat16, 1), 400);
  CheckRandomMixes(GetParam(), NewCpuBackend(Precision::kFloat32, 1), 150);
}

TEST_P(EachArchitecture, SoDoesAnyMixOfAdapters) {
  CheckRandomMixes(GetParam(), NewCpuBackend(Precision::kBFloat16, 1), 60, /*adapters=*/3);
}

INSTANTIATE_TEST_SUITE_P(Engine, EachArchitecture, testing::ValuesIn(TinyConfigs()),
                         [](const auto& test) { return test.param; });

TEST(Engine, RefusesBadStepsAndAdvancesNothing) {
  const auto engine = Must(LoadTinyEngine({.limits = {40, 32, 64}})).engine;
  const auto state = Must(engine->NewState());
  SequenceState* one = state.get();
  const auto error = [&](const RowGroup& group, const std::vector<int>& logit_rows = {}) {
    return ErrorOf(engine->Forward({.groups = {group}, .logit_rows = logit_rows}));
  };
  const auto zeros = [](int count) { return std::vector<TokenId>(count); };
  EXPECT_THAT(error({RowState::kShared, {one}, {1, 70}}), HasSubstr("token 70"));
  EXPECT_THAT(error({RowState::kShared, {one}, {WinnerOf(0)}}), HasSubstr("is outside"));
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
  EXPECT_THAT(ErrorOf(engine->cache().Commit(*one, 2)), HasSubstr("cannot keep 2 of 1"));
}

// Lists how many rows go through each MLP.
class MlpRows : public IdleBackend {
 public:
  void MatMul(Tensor in, const Matrix& weights, Tensor /*bias*/, Tensor /*out*/) override {
    if (weights.shape().gated) rows.push_back(in.rows);
  }

  std::vector<int> rows;
};

TEST(Engine, LastMlpSpansOnlyTheRowsWithLogits) {
  constexpr int kRows = 9;
  const TemporaryFolder folder;
  WriteTinyModel(folder);
  const auto cpu = NewCpuBackend(Precision::kBFloat16, 1);
  const LoadOptions options;
  const LoadedModel model = Must(LoadWeights(folder.path(), *cpu, options));
  const int columns = model.sizes.scratch_columns;
  const auto memory = Must(cpu->Allocate(sizeof(float) * kRows * columns));
  const auto mlp_rows = [&](const std::vector<int>& logit_rows) {
    MlpRows backend;
    const std::vector<TokenId> tokens(kRows);
    const RowRange range = {.rows = kRows};
    const Pass pass = {.backend = backend,
                       .ranks = *options.ranks,
                       .tokens = tokens,
                       .ranges = {&range, 1},
                       .cache = {memory->data(), &model.sizes.cache},
                       .scratch = memory->View(kRows, columns)};
    const Tensor logits = memory->View(logit_rows.size(), kTinyVocabulary);
    CHECK_OK(model.model->Forward(pass, logit_rows, logits));
    return backend.rows;
  };
  EXPECT_THAT(mlp_rows({}), ElementsAre(kRows));
  EXPECT_THAT(mlp_rows({8}), ElementsAre(kRows, 1));
  EXPECT_THAT(mlp_rows({5, 2}), ElementsAre(kRows, 4));
}

TEST(Engine, BoundsTheCacheByFreeMemory) {
  EXPECT_EQ(Must(LoadTinyEngine()).engine->info().cache_tokens, 16 * kTinyContext);
  EXPECT_THAT(ErrorOf(LoadTinyEngine({.limits = {.cache_tokens = INT32_MAX - 16}})),
              HasSubstr("--cache-tokens"));
}

}  // namespace
}  // namespace tandem
