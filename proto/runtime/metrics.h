#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace tandem {

// Counts of durations. Not thread-safe.
class Histogram {
 public:
  static constexpr std::array kBounds = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,   0.25, 0.5,
                                         1.0,   2.5,    5.0,   10.0, 25.0,  60.0, 150.0, 600.0};

  void Observe(double seconds, int times = 1);

 private:
  friend class MetricsPage;

  std::array<uint64_t, kBounds.size() + 1> counts_ = {};
  double sum_ = 0;
};

// Prometheus's text format. Nothing that it is given is escaped, so none of it may be a user's.
class MetricsPage {
 public:
  // Consecutive calls with one name make one family. `labels` is like `code="OK"`.
  void Counter(std::string_view name, std::string_view help, double value,
               std::string_view labels = "");
  void Gauge(std::string_view name, std::string_view help, double value,
             std::string_view labels = "");
  void Add(std::string_view name, std::string_view help, const Histogram& histogram);
  // Under Tandem's names, and under vLLM's, which the Kubernetes inference gateway looks for.
  void AddLoad(uint64_t running, uint64_t waiting, double cache_use);

  const std::string& text() const { return text_; }

 private:
  void Declare(std::string_view name, std::string_view type, std::string_view help);
  void Sample(std::string_view name, std::string_view labels, double value);

  std::string text_;
  std::string family_;
};

}  // namespace tandem
