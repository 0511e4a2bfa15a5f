#pragma once

#include <optional>
#include <vector>

namespace tandem {

struct Distribution {
  double mean;
  double p50;  // Percentiles go by nearest rank, so each is one of the samples.
  double p99;
};

// Nothing if there are no samples.
std::optional<Distribution> Summarize(std::vector<double> samples);

// Waiting times of many streams, in milliseconds.
struct Latencies {
  std::vector<double> first_token;
  std::vector<double> between_tokens;
};

// Turns the arrival times of one stream's responses into samples.
class StreamTimer {
 public:
  explicit StreamTimer(double sent_ms) : last_ms_(sent_ms) {}

  // Tokens that arrive together share the wait for them equally. Those that arrive with the first
  // token give no sample, since their wait cannot be told from the prompt's.
  void Record(double now_ms, int tokens, Latencies& latencies);

 private:
  double last_ms_;
  bool started_ = false;
};

}  // namespace tandem
