#include "proto/runtime/metrics.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace tandem {

void Histogram::Observe(double seconds, int times) {
  counts_[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()] += times;
  sum_ += seconds * times;
}

void MetricsPage::Counter(std::string_view name, std::string_view help, double value,
                          std::string_view labels) {
  Declare(name, "counter", help);
  Sample(name, labels, value);
}

void MetricsPage::Gauge(std::string_view name, std::string_view help, double value,
                        std::string_view labels) {
  Declare(name, "gauge", help);
  Sample(name, labels, value);
}

void MetricsPage::Add(std::string_view name, std::string_view help, const Histogram& histogram) {
  Declare(name, "histogram", help);
  uint64_t count = 0;
  for (size_t i = 0; i < histogram.counts_.size(); ++i) {
    const std::string bound =
        i < Histogram::kBounds.size() ? absl::StrCat(Histogram::kBounds[i]) : "+Inf";
    count += histogram.counts_[i];
    Sample(absl::StrCat(name, "_bucket"), absl::StrCat("le=\"", bound, "\""), count);
  }
  Sample(absl::StrCat(name, "_sum"), "", histogram.sum_);
  Sample(absl::StrCat(name, "_count"), "", count);
}

void MetricsPage::AddLoad(uint64_t running, uint64_t waiting, double cache_use) {
  for (const char* name : {"tandem_running_requests", "vllm:num_requests_running"}) {
    Gauge(name, "Requests that hold a place in a worker's cache.", running);
  }
  for (const char* name : {"tandem_queued_requests", "vllm:num_requests_waiting"}) {
    Gauge(name, "Requests that wait for one.", waiting);
  }
  for (const char* name : {"tandem_cache_use_ratio", "vllm:kv_cache_usage_perc"}) {
    Gauge(name, "The share of the cache that running requests hold, from 0 to 1.", cache_use);
  }
}

void MetricsPage::Declare(std::string_view name, std::string_view type, std::string_view help) {
  if (family_ == name) return;
  family_ = name;
  absl::StrAppend(&text_, "# HELP ", name, " ", help, "\n# TYPE ", name, " ", type, "\n");
}

void MetricsPage::Sample(std::string_view name, std::string_view labels, double value) {
  absl::StrAppend(&text_, name, labels.empty() ? "" : absl::StrCat("{", labels, "}"),
                  absl::StrFormat(" %.15g\n", value));
}

}  // namespace tandem
