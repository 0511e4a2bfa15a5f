#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "router/sampling/constrained_sampler.h"
#include "router/sampling/policies.h"
#include "tests/status_helpers.h"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const std::vector<float> kLogits = {2, 1.5, 1, 0, -1, -2};

// Allows exactly three odd tokens.
class ThreeOddTokens : public GrammarState {
 public:
  std::vector<uint32_t> Mask() override { return {complete() ? 0U : 0b101010U}; }
  bool Accept(TokenId token) override {
    const bool allowed = token % 2 == 1 && !complete();
    accepted_ += allowed ? 1 : 0;
    return allowed;
  }
  bool complete() const override { return accepted_ == 3; }
  std::unique_ptr<GrammarState> Clone() const override {
    return std::make_unique<ThreeOddTokens>(*this);
  }

 private:
  int accepted_ = 0;
};

TEST(MirostatSampler, FollowsTheContractsTable) {
  MirostatSampler sampler = Must(MirostatSampler::Create(
      {.temperature = 0.8, .penalties = {1.25, 0.25, 0.5, 3}, .mirostat = {{1.5, 0.5}}}, {42}));
  EXPECT_EQ(sampler.mu(), 3);
  struct Step {
    std::vector<TokenId> kept;
    TokenId token;
    double probability;
    double mu;
  };
  const std::vector<Step> steps = {
      {{0, 1, 2}, 0, 0.548918, 3.317331},    {{0, 1, 2}, 1, 0.505303, 3.574942},
      {{0, 1, 2, 3}, 3, 0.109421, 2.728924}, {{0, 1, 2}, 1, 0.215635, 2.372257},
      {{0, 2}, 0, 0.777300, 2.940529},       {{0, 1, 2}, 2, 0.428842, 3.079788}};
  for (const Step& step : steps) {
    const double mu_before = sampler.mu();
    const ProcessedRow row = Must(sampler.ProcessLogits(kLogits, sampler.generated_tokens()));
    std::vector<TokenId> kept(row.candidates.size());
    std::ranges::transform(row.candidates, kept.begin(), &Candidate::token);
    EXPECT_THAT(kept, testing::UnorderedElementsAreArray(step.kept));
    EXPECT_EQ(row.bound, kMinusInfinity);
    const Candidate drawn = sampler.SampleProcessed(row).value();
    EXPECT_EQ(drawn.token, step.token);
    EXPECT_NEAR(std::exp(drawn.z - row.lse), step.probability, 1e-5);
    EXPECT_EQ(sampler.mu(), mu_before);
    ASSERT_TRUE(sampler.CommitToken(drawn, row).ok());
    EXPECT_NEAR(sampler.mu(), step.mu, 1e-5);
  }
}

TEST(MirostatSampler, KeepsTheBestTokenIfNoneQualifies) {
  MirostatSampler sampler = Must(MirostatSampler::Create({.mirostat = {{0.25, 0.5}}}, {}));
  EXPECT_EQ(Must(sampler.Sample(kLogits)), 0);
  EXPECT_EQ(sampler.mu(), 0.625);
}

TEST(MirostatSampler, HasDefaultsAndValidates) {
  const MirostatSampler sampler;
  EXPECT_EQ(sampler.tau(), 5);
  EXPECT_EQ(sampler.eta(), 0.1F);
  EXPECT_EQ(sampler.mu(), 10);
  EXPECT_EQ(sampler.penalties(), Penalties());
  EXPECT_FALSE(sampler.uses_checkpoint_defaults());
  EXPECT_FALSE(sampler.supports_exact_optimistic_promotion());
  EXPECT_FALSE(sampler.grammar_is_complete());
  EXPECT_THAT(ErrorOf(MirostatSampler::Create({.mirostat = {{0, 1}}}, {})), HasSubstr("tau"));
  EXPECT_THAT(ErrorOf(MirostatSampler::Create({.mirostat = {{1, NAN}}}, {})), HasSubstr("eta"));
  EXPECT_THAT(ErrorOf(MirostatSampler::Create({.temperature = 0}, {})), HasSubstr("temperature"));
}

TEST(MirostatSampler, AcceptsTokensResetsAndCopiesIndependently) {
  MirostatSampler sampler = Must(MirostatSampler::Create({.mirostat = {{3, 0.5}}}, {}));
  ASSERT_TRUE(sampler.AcceptToken(4, 0.25).ok());
  for (const double probability : {0.0, -1.0, 1.5, double{NAN}}) {
    EXPECT_FALSE(sampler.AcceptToken(1, probability).ok());
  }
  const MirostatSampler copy = sampler;
  sampler.Reset();
  EXPECT_EQ(sampler.mu(), 6);
  EXPECT_EQ(sampler.tau(), 3);
  EXPECT_THAT(sampler.generated_tokens(), ElementsAre());
  EXPECT_DOUBLE_EQ(copy.mu(), 6.5);
  EXPECT_THAT(copy.generated_tokens(), ElementsAre(4));
}

TEST(FilterSampler, ProcessesAnExplicitHistoryWithoutChanging) {
  FilterSampler sampler =
      Must(FilterSampler::Create({.temperature = 0, .penalties = {.presence = 5}}, {}));
  EXPECT_EQ(Must(sampler.ProcessLogits(kLogits, std::vector{0, 1})).candidates[0].token, 2);
  EXPECT_THAT(ErrorOf(sampler.ProcessLogits(kLogits, std::vector{6})), HasSubstr("history"));
  EXPECT_EQ(Must(sampler.Sample(kLogits)), 0);
  EXPECT_EQ(Must(sampler.Sample(kLogits)), 1);
  EXPECT_TRUE(sampler.supports_exact_optimistic_promotion());
}

TEST(ConstrainedSampler, MasksAndPassesOnThePolicysAnswers) {
  ConstrainedSampler sampler(Must(FilterSampler::Create({.temperature = 0}, {}, true)).Clone(),
                             std::make_unique<ThreeOddTokens>());
  EXPECT_TRUE(sampler.uses_checkpoint_defaults());
  EXPECT_TRUE(sampler.supports_exact_optimistic_promotion());
  EXPECT_EQ(Must(sampler.Sample(kLogits)), 1);
  EXPECT_TRUE(sampler.PrefixIsComplete(std::vector{1, 3, 5}));
  EXPECT_FALSE(sampler.PrefixIsComplete(std::vector{1, 3}));
  EXPECT_FALSE(sampler.PrefixIsComplete(std::vector{1, 2, 5}));
  EXPECT_FALSE(sampler.PrefixIsComplete(std::vector{3, 3, 5}));
  const std::unique_ptr<Sampler> copy = sampler.Clone();
  EXPECT_EQ(Must(sampler.Sample(kLogits)), 1);
  EXPECT_EQ(Must(sampler.Sample(kLogits)), 1);
  EXPECT_TRUE(sampler.grammar_is_complete());
  EXPECT_FALSE(copy->grammar_is_complete());
}

TEST(ConstrainedSampler, CommitsToBothOrNeither) {
  ConstrainedSampler sampler(MirostatSampler().Clone(), std::make_unique<ThreeOddTokens>());
  EXPECT_FALSE(sampler.supports_exact_optimistic_promotion());
  EXPECT_FALSE(sampler.CommitToken({.token = 2}, {}).ok());
  EXPECT_FALSE(sampler.CommitToken({.token = 1, .z = kMinusInfinity}, {}).ok());
  EXPECT_EQ(sampler.state().mu(), 10);
  EXPECT_THAT(sampler.state().output(), ElementsAre());
  EXPECT_TRUE(sampler.PrefixIsComplete(std::vector{1, 1, 1}));
}

}  // namespace
}  // namespace tandem
