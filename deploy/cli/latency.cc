#include "deploy/cli/latency.h"

#include <algorithm>
#include <numeric>

namespace tandem {

std::optional<Distribution> Summarize(std::vector<double> samples) {
  if (samples.empty()) return std::nullopt;
  std::ranges::sort(samples);
  const auto percentile = [&](size_t p) { return samples[(p * samples.size() + 99) / 100 - 1]; };
  return Distribution{.mean = std::reduce(samples.begin(), samples.end()) / samples.size(),
                      .p50 = percentile(50),
                      .p99 = percentile(99)};
}

void StreamTimer::Record(double now_ms, int tokens, Latencies& latencies) {
  if (tokens == 0) return;
  const double wait = now_ms - last_ms_;
  if (started_) {
    latencies.between_tokens.insert(latencies.between_tokens.end(), tokens, wait / tokens);
  } else {
    latencies.first_token.push_back(wait);
  }
  started_ = true;
  last_ms_ = now_ms;
}

}  // namespace tandem
