#include "proto/runtime/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <limits>

namespace tandem {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;

// Adds a metric to the family called `name`, which it creates if need be.
prometheus::ClientMetric& AddMetric(std::vector<MetricFamily>& families, MetricType type,
                                    std::string_view name, std::string_view help,
                                    MetricsPage::Labels labels) {
  auto family = std::ranges::find(families, name, &MetricFamily::name);
  if (family == families.end()) {
    family = families.insert(family, {std::string(name), std::string(help), type});
  }
  prometheus::ClientMetric& metric = family->metric.emplace_back();
  for (const auto& [label, value] : labels) {
    metric.label.push_back({std::string(label), std::string(value)});
  }
  return metric;
}

}  // namespace

void Histogram::Observe(double seconds, int times) {
  counts_[std::ranges::lower_bound(kBounds, seconds) - kBounds.begin()] += times;
  sum_ += seconds * times;
}

MetricsPage::MetricsPage() = default;

MetricsPage::~MetricsPage() = default;

void MetricsPage::Counter(std::string_view name, std::string_view help, double value,
                          Labels labels) {
  AddMetric(families_, MetricType::Counter, name, help, labels).counter.value = value;
}

void MetricsPage::Gauge(std::string_view name, std::string_view help, double value, Labels labels) {
  AddMetric(families_, MetricType::Gauge, name, help, labels).gauge.value = value;
}

void MetricsPage::Add(std::string_view name, std::string_view help, const Histogram& histogram) {
  auto& metric = AddMetric(families_, MetricType::Histogram, name, help, {}).histogram;
  metric.sample_sum = histogram.sum_;
  for (size_t i = 0; i < histogram.counts_.size(); ++i) {
    const double bound = i < Histogram::kBounds.size() ? Histogram::kBounds[i]
                                                       : std::numeric_limits<double>::infinity();
    metric.sample_count += histogram.counts_[i];
    metric.bucket.push_back({.cumulative_count = metric.sample_count, .upper_bound = bound});
  }
}

void MetricsPage::AddLoad(uint64_t running, uint64_t waiting, double cache_use,
                          Labels vllm_labels) {
  const auto add = [&](const char* own_name, const char* vllm_name, const char* help,
                       double value) {
    Gauge(own_name, help, value);
    Gauge(vllm_name, help, value, vllm_labels);
  };
  add("tandem_running_requests", "vllm:num_requests_running",
      "Requests that hold a place in a worker's cache.", running);
  add("tandem_queued_requests", "vllm:num_requests_waiting",
      "Requests that wait for a place in a worker's cache.", waiting);
  add("tandem_cache_use_ratio", "vllm:kv_cache_usage_perc",
      "The share of the cache that running requests hold, from 0 to 1.", cache_use);
}

std::string MetricsPage::text() const { return prometheus::TextSerializer().Serialize(families_); }

}  // namespace tandem
