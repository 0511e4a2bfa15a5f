#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "router/cluster/replica.h"
#include "router/dispatch/turn.h"

namespace tandem {

// What speaks for a request being the one that kills its workers.
struct Suspicion {
  std::vector<uint64_t> deaths;  // The ids of the processes that died with it in their pass.
  int deaths_beside = 0;         // Of those that had it, but not in their pass.
  int cleared_at = 0;            // With this many tokens of output, all is forgotten.
  uint64_t group = 0;            // Unless 0, it shares passes only within this group.
};

// A request's place in the dispatcher, whose mutex guards all of it but the runner's state.
struct Call : std::enable_shared_from_this<Call> {
  using Clock = Generation::Clock;

  const Caller& caller() const { return sink->caller(); }
  const Generation& generation() const { return runner->generation(); }

  uint64_t id = 0;
  std::shared_ptr<ResponseSink> sink;
  Clock::time_point arrival;
  uint64_t key = 0;  // A hash of its tenant.

  std::optional<TurnRunner> runner;  // Unset while its job is being prepared.
  Progress progress;                 // After its last turn.
  TurnInput input;                   // For its next.
  bool has_turn = false;             // One is running or waits in a pool.
  bool wants_turn = false;           // Something has happened since that one began.
  std::optional<absl::Status> end;   // Once set, its next turn is its last.

  std::shared_ptr<ClassPin> class_pin;  // Never null.
  std::string fingerprint;              // Of its last replica; empty until it has had one.
  bool has_rows = false;                // A worker has computed a part of its answer.
  bool queued = false;                  // It is prepared, and no worker has started it yet.

  Replica* replica = nullptr;  // Null while no worker has it.
  uint64_t sequence = 0;
  // What it counts for on that replica.
  bool unstarted = false;
  int64_t replay_tokens = 0;
  bool holds_replica = false;

  bool moving = false;  // Its stream is stalled until it has been replayed.
  int migrations = 0;
  Suspicion suspicion;

  Clock::time_point last_placed;
  Clock::time_point last_reading;
  std::optional<Clock::time_point> first_token;
  Clock::time_point last_token;
};

}  // namespace tandem
