#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "deploy/cli/client.h"

namespace tandem {

struct BenchOptions {
  std::string server;
  ClientOptions client;
  int streams = 1;              // Requests in flight at once.
  std::optional<int> requests;  // In all; four for each stream if unset.
  int prompt_tokens = 128;
  int output_tokens = 128;
  // The seed of the prompts. It is random if unset, so that a rerun finds nothing cached.
  std::optional<uint64_t> seed;
  bool json = false;
};

// `tandem bench`: keeps `streams` greedy requests in flight and prints throughput and latency.
// The first request that fails ends the run.
absl::Status Bench(const BenchOptions& options);

}  // namespace tandem
