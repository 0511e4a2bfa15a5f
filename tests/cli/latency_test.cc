#include "deploy/cli/latency.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace tandem {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::Optional;

TEST(SummarizeTest, GoesByNearestRank) {
  std::vector<double> samples;
  for (int i = 200; i > 0; --i) samples.push_back(i);
  EXPECT_THAT(Summarize(samples), Optional(FieldsAre(100.5, 100, 198)));
  EXPECT_THAT(Summarize({9, 1, 2}), Optional(FieldsAre(4, 2, 9)));
  EXPECT_THAT(Summarize({7}), Optional(FieldsAre(7, 7, 7)));
  EXPECT_FALSE(Summarize({}).has_value());
}

TEST(StreamTimerTest, SharesAWaitAmongTheTokensOfAResponse) {
  Latencies latencies;
  StreamTimer timer(100);
  timer.Record(101, 0, latencies);
  timer.Record(150, 2, latencies);
  timer.Record(160, 1, latencies);
  timer.Record(165, 0, latencies);
  timer.Record(172, 3, latencies);
  EXPECT_THAT(latencies.first_token, ElementsAre(50));
  EXPECT_THAT(latencies.between_tokens, ElementsAre(10, 4, 4, 4));
}

}  // namespace
}  // namespace tandem
