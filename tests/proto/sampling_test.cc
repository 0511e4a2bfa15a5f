#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <random>

#include "proto/sampling/policy_state.h"
#include "proto/sampling/portable_math.h"
#include "proto/sampling/process_row.h"

namespace tandem {
namespace {

using testing::ElementsAre;
using testing::FloatNear;
using testing::Pointwise;

const std::vector<float> kLogits = {2, 1.5, 1, 0, -1, -2};

// Every kept token's z, and -inf for the others.
std::vector<float> KeptValues(const PolicyState& state,
                              const std::vector<float>& logits = kLogits) {
  RowJob job = state.NextJob();
  job.candidates = logits.size();
  std::vector<float> z(logits.size(), kMinusInfinity);
  for (const Candidate& kept : ProcessRow(logits, job).candidates) z[kept.token] = kept.z;
  return z;
}

std::vector<TokenId> Kept(const SamplingSettings& settings, const std::vector<float>& logits) {
  const std::vector<float> z = KeptValues(PolicyState(settings, {}, 0, 0), logits);
  std::vector<TokenId> kept;
  for (TokenId token = 0; token < z.size(); ++token) {
    if (z[token] > kMinusInfinity) kept.push_back(token);
  }
  return kept;
}

TEST(PortableMath, AgreesWithLibm) {
  std::mt19937 random(1);
  std::uniform_real_distribution<double> unit(0, 1);
  for (int i = 0; i < 20000; ++i) {
    const double x = 160 * unit(random) - 80;
    ASSERT_NEAR(portable::Exp(x) / std::exp(x), 1, 1e-14);
    ASSERT_NEAR(portable::Log(std::exp(x)), x, 1e-13);
    const double u = std::exp(-std::abs(x) / 2);
    ASSERT_NEAR(portable::Log1p(-u) / std::log1p(-u), 1, 1e-14);
    ASSERT_NEAR(portable::SinCos(x * 1e4).sine, std::sin(x * 1e4), 1e-12);
    ASSERT_NEAR(portable::SinCos(x * 1e4).cosine, std::cos(x * 1e4), 1e-12);
    const auto narrow = static_cast<float>(x);
    ASSERT_NEAR(portable::ExpFloat(narrow) / std::exp(double{narrow}), 1, 2e-7);
  }
  EXPECT_EQ(portable::ExpFloat(0), 1);
  EXPECT_EQ(portable::ExpFloat(kMinusInfinity), 0);
  EXPECT_TRUE(std::isnan(portable::ExpFloat(std::nanf(""))));
}

TEST(Noise, HasTheContractsValues) {
  EXPECT_THAT(Philox({0, 0, 0, 0}, 42),
              ElementsAre(0x9ceaf053, 0x77f5493b, 0x12bf50ad, 0x5742b3d7));
  const std::vector<double> expected = {0.458526, 0.875097,  0.926078,
                                        0.501347, -0.071267, -0.395674};
  for (TokenId token = 0; token < 6; ++token) {
    EXPECT_NEAR(Gumbel({.seed = 42}, 0, token), expected[token], 1e-5);
  }
  EXPECT_NEAR(Gumbel({.seed = (uint64_t{1} << 63) + 5}, 1000, 151935), 0.622214, 1e-5);
}

TEST(Noise, HashesThePromptAsZlibDoes) {
  EXPECT_EQ(PromptCrc({}), 0);
  EXPECT_EQ(PromptCrc(std::vector<TokenId>{0x34333231, 0x38373635}), 0x9AE0DAAF);  // "12345678"
}

TEST(ProcessRow, PenalisesWithinTheWindow) {
  const auto penalised = [](int last_n, std::span<const TokenId> prompt = {}) {
    PolicyState state({.penalties = {1.25, 0.25, 0.5, last_n, true}}, prompt, 0, 0);
    for (const TokenId token : {1, 0, 4, 0, 3}) state.Append(token);
    std::vector<float> z = KeptValues(state);
    const float shift = -2 - z[5];  // Token 5 is never penalised.
    for (float& value : z) value += shift;
    return z;
  };
  EXPECT_THAT(penalised(-1), Pointwise(FloatNear(1e-5), {0.6, 0.45, 1.0, -0.75, -2.0, -2.0}));
  EXPECT_THAT(penalised(3), Pointwise(FloatNear(1e-5), {0.85, 1.5, 1.0, -0.75, -2.0, -2.0}));
  EXPECT_THAT(penalised(0), Pointwise(FloatNear(1e-5), kLogits));
  // The prompt gets the repeat penalty alone, once, and never leaves the window.
  EXPECT_THAT(penalised(3, std::vector<TokenId>{0, 1, 2, 2}),
              Pointwise(FloatNear(1e-5), {0.85, 1.2, 0.8, -0.75, -2.0, -2.0}));
}

TEST(ProcessRow, FiltersAfterScaling) {
  const PolicyState state({.temperature = 0.5, .top_p = 0.8}, {}, 0, 0);
  const float lse = ProcessRow(kLogits, state.NextJob()).lse;
  std::vector<float> p = KeptValues(state);
  for (float& value : p) value = std::exp(value - lse);
  EXPECT_THAT(p, Pointwise(FloatNear(1e-5), {0.731059, 0.268941, 0.0, 0.0, 0.0, 0.0}));
}

TEST(ProcessRow, KeepsOrDropsEqualLogitsTogether) {
  const std::vector<float> logits = {0, 1, 2, 1, -40, kMinusInfinity};
  EXPECT_THAT(Kept({.top_k = 2}, logits), ElementsAre(1, 2, 3));
  EXPECT_THAT(Kept({.top_k = 5}, logits), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_THAT(Kept({.top_p = 0.5}, logits), ElementsAre(2));  // It holds 0.534.
  EXPECT_THAT(Kept({.top_p = 0.55}, logits), ElementsAre(1, 2, 3));
  EXPECT_THAT(Kept({.top_k = 2, .top_p = 0.55}, logits), ElementsAre(2));  // Now 0.576.
  EXPECT_THAT(Kept({.min_p = 0.3}, logits), ElementsAre(1, 2, 3));
  EXPECT_THAT(Kept({.temperature = 0}, {1, 3, 3}), ElementsAre(1));
}

TEST(ProcessRow, RanksEqualLogitsByTheirIds) {
  const std::vector<float> logits = {1, 3, 1, kMinusInfinity, 1, 0};
  const SamplingSettings settings = {.top_k = 2};  // It keeps all that tie with the second.
  const auto ranks = [&](RowJob job) {
    std::vector<int> result;
    for (job.given = 0; *job.given < std::ssize(logits); ++*job.given) {
      result.push_back(ProcessRow(logits, job).rank);
    }
    return result;
  };
  RowJob job = {.settings = &settings, .top_logprobs = 20, .ranks = true};
  EXPECT_EQ(ranks(job), (std::vector{2, 1, 3, 0, 4, 5}));
  job.sampled_top = true;
  EXPECT_EQ(ranks(job), (std::vector{2, 1, 3, 0, 4, 0}));
  const ProcessedRow row = ProcessRow(logits, job);
  const float tied = -2 - row.lse;
  EXPECT_EQ(row.top, (std::vector<TokenLogprob>{{1, -row.lse}, {0, tied}, {2, tied}, {4, tied}}));
}

TEST(ProcessRow, ReportsFaults) {
  const PolicyState state({}, {}, 0, 0);
  RowJob job = state.NextJob();
  EXPECT_EQ(ProcessRow(std::vector<float>{0, NAN}, job).fault, RowFault::kNotFinite);
  EXPECT_EQ(ProcessRow(std::vector<float>{0, INFINITY}, job).fault, RowFault::kNotFinite);
  const std::vector<uint32_t> nothing = {0};
  job.mask = nothing;
  EXPECT_EQ(ProcessRow(kLogits, job).fault, RowFault::kNothingAllowed);
}

TEST(Draw, GivesTheContractsTokens) {
  PolicyState state({}, {}, 42, 0);
  for (uint32_t index = 0; index < 12; ++index) {
    const ProcessedRow row = ProcessRow(kLogits, state.NextJob());
    if (index == 1) {
      std::vector<TokenId> candidates(row.candidates.size());
      std::ranges::transform(row.candidates, candidates.begin(), &Candidate::token);
      EXPECT_THAT(candidates, testing::UnorderedElementsAre(0, 1, 2, 4));
      EXPECT_NEAR(row.lse, 0.778337, 1e-5);
      EXPECT_NEAR(row.bound, -2.653886, 1e-5);
    }
    state.Commit(Draw(row, state.noise(), index).value(), row);
  }
  EXPECT_THAT(state.output(), ElementsAre(0, 0, 3, 1, 0, 2, 1, 0, 1, 2, 1, 0));
}

TEST(Draw, AsksForMoreCandidatesButNeverChangesTheWinner) {
  PolicyState state({}, {}, 7, 0);
  int retries = 0;
  for (uint32_t index = 0; index < 200; ++index) {
    RowJob job = state.NextJob();
    const TokenId winner = ProcessRow(kLogits, job).candidates[0].token;
    std::optional<Candidate> drawn;
    for (job.candidates = 1; !drawn; job.candidates *= 4) {
      drawn = Draw(ProcessRow(kLogits, job), state.noise(), index, /*tolerance=*/2);
      retries += drawn ? 0 : 1;
    }
    ASSERT_EQ(drawn->token, winner);
    state.Append(winner);
  }
  EXPECT_GT(retries, 50);
}

}  // namespace
}  // namespace tandem
