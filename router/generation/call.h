#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "router/cluster/replica.h"
#include "router/generation/generation.h"

namespace tandem {

// A request's place in the dispatcher.
struct Call {
  using Clock = Generation::Clock;

  uint64_t id = 0;
  std::shared_ptr<ResponseSink> sink;
  Clock::time_point arrival;
  std::optional<Generation> generation;  // Unset while its job is being prepared.

  Replica* replica = nullptr;  // Null while no worker has it.
  uint64_t sequence = 0;
  // What it counts for on that replica.
  bool unstarted = false;
  int64_t replay_tokens = 0;
  bool holds_replica = false;

  bool moving = false;  // Its stream is stalled until it has been replayed.
  // Replicas that died under it, until it has got as far as `cleared_at` tokens of output.
  int crashes = 0;
  int cleared_at = 0;

  Clock::time_point last_placed;
  Clock::time_point last_reading;
  std::optional<Clock::time_point> first_token;
  Clock::time_point last_token;
};

}  // namespace tandem
