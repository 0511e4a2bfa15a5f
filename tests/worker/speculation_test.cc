#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "worker/scheduler/speculation/guess.h"
#include "worker/scheduler/speculation/pass_costs.h"

namespace tandem {
namespace {

using testing::ElementsAre;

// A machine that drifts by a third, on which rows are free up to `ridge` and then cost in full.
PassCosts Learn(double ridge) {
  PassCosts costs;
  std::mt19937 random(1);
  for (int pass = 0; pass < 3000; ++pass) {
    const int rows = 1 << random() % 8;
    const double noise = 1 + static_cast<double>(random() % 100) / 1000;
    costs.Observe(rows, std::max(1.0, rows / ridge) * (1 + std::sin(pass / 50.0) / 6) * noise);
  }
  return costs;
}

TEST(PassCosts, AreLearntThroughDriftAndNoise) {
  EXPECT_NEAR(Learn(4).Of(4), 1, 0.15);
  EXPECT_NEAR(Learn(4).Of(64), 16, 2);
  EXPECT_NEAR(Learn(128).Of(64), 1, 0.2);
}

TEST(ChooseLengths, TakesTheLikeliestTokensAndNoneUnderLoad) {
  const std::vector<std::vector<float>> drafts = {{0.8, 0.6, 0.1}, {0.2}, {}};
  EXPECT_THAT(ChooseLengths(drafts, 3, 99, Learn(128)).lengths, ElementsAre(3, 1, 0));
  EXPECT_THAT(ChooseLengths(drafts, 3, 2, Learn(128)).lengths, ElementsAre(2, 0, 0));
  EXPECT_THAT(ChooseLengths(drafts, 3, 99, Learn(4)).lengths, ElementsAre(1, 0, 0));
  EXPECT_THAT(ChooseLengths(drafts, 32, 99, Learn(4)).lengths, ElementsAre(0, 0, 0));
}

TEST(Guess, ARecordOutweighsAClaim) {
  HitRates rates;
  Guess guess;
  for (int round = 0; round < 100; ++round) {
    guess.Restart(rates);
    guess.Add(1, 0.3);
    guess.Add(2, 0.9);
    guess.Add(3, 0.5);
    if (round == 99) break;
    guess.Follow(1);
    guess.Follow(7);
    EXPECT_EQ(guess.size(), 0);
  }
  const std::vector<float> survival = guess.Survival(9);
  EXPECT_GT(survival[0], 0.9);
  EXPECT_LT(survival[1], 0.1);
  EXPECT_FLOAT_EQ(survival[2], survival[1] / 2);
}

}  // namespace
}  // namespace tandem
