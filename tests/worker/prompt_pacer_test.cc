#include "worker/prompt_pacer.h"

#include <gtest/gtest.h>

#include <climits>

namespace tandem {
namespace {

TEST(PromptPacer, KeepsTheGapAsThePromptsRowsGrowDearer) {
  constexpr double kUsual = 0.03;
  const PassCosts costs;
  PromptPacer pacer(costs);
  pacer.Observe(8, 0, kUsual);
  EXPECT_EQ(pacer.PromptRows(0, 1), INT_MAX);
  for (int done = 0; done < 4000;) {
    const int rows = pacer.PromptRows(8, 1);
    const double seconds = kUsual + rows * 0.002 * (1 + done / 3000.0);
    ASSERT_GT(seconds, 1.8 * kUsual);
    ASSERT_LT(seconds, 2.3 * kUsual);
    pacer.Observe(8, rows, seconds);
    done += rows;
  }
  EXPECT_GE(pacer.PromptRows(8, 10), 10 * pacer.PromptRows(8, 1));
}

}  // namespace
}  // namespace tandem
