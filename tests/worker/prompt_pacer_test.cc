#include "worker/scheduler/prompt_pacer.h"

#include <gtest/gtest.h>

#include <climits>

#include "worker/scheduler/row_budget.h"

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

TEST(RowBudget, FindsTheRowsThatTakeSixTimesALoneOne) {
  for (const double row_cost : {0.1, 0.02, 0.001}) {  // As a share of the rest of a pass.
    const auto seconds = [&](int rows) { return 0.01 * (1 + row_cost * rows); };
    RowBudget budget;
    budget.Observe(1, seconds(1));
    budget.Observe(2, 1000 * seconds(2));  // The machine was busy.
    int rows = 0;
    for (int pass = 0; pass < 8; ++pass) {
      rows = std::min(budget.rows(), 512);
      budget.Observe(rows, seconds(rows));
    }
    EXPECT_LT(seconds(rows), 6.1 * seconds(1));
    EXPECT_TRUE(rows == 512 || seconds(rows) > 5.5 * seconds(1)) << rows;
  }
}

}  // namespace
}  // namespace tandem
