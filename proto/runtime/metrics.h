#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace prometheus {
struct MetricFamily;
}  // namespace prometheus

namespace tandem {

// Counts durations in fixed buckets. Observe runs for every token, so it neither locks nor
// allocates, and the class is not thread-safe.
class Histogram {
 public:
  // The upper bound of each bucket, in seconds. One more bucket holds all that is longer.
  static constexpr std::array kBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,   0.25, 0.5,
                                         1.0,   2.5,    5.0,   10.0, 25.0,  60.0, 150.0, 600.0};

  void Observe(double seconds, int times = 1);

 private:
  friend class MetricsPage;

  std::array<uint64_t, kBounds.size() + 1> counts_ = {};
  double sum_ = 0;
};

// Collects the values of one scrape, and gives them in Prometheus's text format. A label's value
// may be any text. Names and help are written as they are, so they should be literals.
class MetricsPage {
 public:
  // Names and values, as in {{"code", "OK"}}.
  using Labels = std::initializer_list<std::pair<std::string_view, std::string_view>>;

  MetricsPage();
  ~MetricsPage();

  // Calls with one name and different labels make one metric family.
  void Counter(std::string_view name, std::string_view help, double value, Labels labels = {});
  void Gauge(std::string_view name, std::string_view help, double value, Labels labels = {});
  void Add(std::string_view name, std::string_view help, const Histogram& histogram);
  // Adds the load under Tandem's names, and under vLLM's, which the Kubernetes inference gateway
  // looks for. Only the latter get the labels.
  void AddLoad(uint64_t running, uint64_t waiting, double cache_use, Labels vllm_labels = {});

  std::string text() const;

 private:
  std::vector<prometheus::MetricFamily> families_;
};

}  // namespace tandem
