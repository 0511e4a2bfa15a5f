#include "proto/runtime/metrics.h"

#include <gmock/gmock.h>

#include "absl/strings/str_split.h"

namespace tandem {
namespace {

std::vector<std::string> LinesOf(const MetricsPage& page) {
  return absl::StrSplit(page.text(), '\n', absl::SkipEmpty());
}

TEST(MetricsPage, ALabelStaysText) {
  MetricsPage page;
  page.Counter("asked_total", "Questions.", 3, {{"who", "a\"} 1\nplanted{x=\"\\"}});
  page.Gauge("share", "A share.", 0.25);
  page.Counter("asked_total", "Questions.", 123456789012, {{"who", "b"}});
  EXPECT_THAT(LinesOf(page),
              testing::ElementsAre("# HELP asked_total Questions.", "# TYPE asked_total counter",
                                   R"(asked_total{who="a\"} 1\nplanted{x=\"\\"} 3)",
                                   R"(asked_total{who="b"} 123456789012)", "# HELP share A share.",
                                   "# TYPE share gauge", "share 0.25"));
}

TEST(MetricsPage, BucketsAreCumulativeAndKeepTheirLabels) {
  Histogram histogram;
  histogram.Observe(0.25, 2);
  histogram.Observe(1000);
  MetricsPage page;
  page.Add("wait", "Waits.", histogram);
  std::vector<std::string> expected = {"# HELP wait Waits.", "# TYPE wait histogram",
                                       "wait_count 3", "wait_sum 1000.5",
                                       R"(wait_bucket{le="+Inf"} 3)"};
  for (const std::string bound : {"0.001", "0.0025", "0.005", "0.01", "0.025", "0.05", "0.1"}) {
    expected.push_back("wait_bucket{le=\"" + bound + "\"} 0");
  }
  for (const std::string bound : {"0.25", "0.5", "1", "2.5", "5", "10", "25", "60", "150", "600"}) {
    expected.push_back("wait_bucket{le=\"" + bound + "\"} 2");
  }
  EXPECT_THAT(LinesOf(page), testing::UnorderedElementsAreArray(expected));
}

}  // namespace
}  // namespace tandem
