#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "router/cluster/replica.h"
#include "router/dispatch/clock.h"
#include "router/dispatch/turn.h"

namespace tandem {

// Later calls have greater ids.
using CallId = uint64_t;

// The evidence that a request is the one that crashes its workers (see Quarantine).
struct Suspicion {
  std::vector<uint64_t> deaths;  // The ids of the processes that died with it in their pass.
  int deaths_outside_pass = 0;   // Of processes that had it, but not in their pass.
  int cleared_at = 0;            // Once its output has this many tokens, the evidence is dropped.
  uint64_t group = 0;            // Unless 0, it shares passes only with this group of suspects.
};

// One choice of a request, from its arrival to its end. The dispatcher's mutex guards all of it but
// the inside of `runner`, which belongs to the call's current turn.
struct Call : std::enable_shared_from_this<Call> {
  const Caller& caller() const { return sink->caller(); }
  const Generation& generation() const { return runner->generation(); }
  std::string_view adapter_hash() const { return adapter ? adapter->hash() : std::string_view(); }

  // These never change.
  CallId id = 0;
  std::shared_ptr<ResponseSink> sink;
  DispatchTime arrival;
  uint64_t key = 0;  // A hash of its tenant, which stands for its API key.

  // Its turns.
  std::optional<TurnRunner> runner;  // Unset while its job is being prepared.
  Progress progress;                 // As of its last turn.
  TurnInput input;                   // For its next turn.
  bool has_turn = false;             // A turn is running, or waits for a thread.
  bool wants_turn = false;           // Something has happened since that turn began.
  std::optional<absl::Status> end;   // Once this is set, its next turn is its last.

  // Admission.
  bool queued = false;  // It is prepared, and no worker has started it yet.

  // Placement.
  std::shared_ptr<const v1::ModelVersion> adapter;  // Null for the base model.
  std::string cache_salt;
  std::shared_ptr<ClassPin> class_pin;  // Never null.
  bool was_placed = false;              // It has, or once had, a replica.
  std::string fingerprint;              // Of its last replica.
  bool has_rows = false;                // A worker has computed a part of its answer.
  bool migrating = false;  // It left a replica in mid-answer, and has had no row since.
  int migrations = 0;
  Replica* replica = nullptr;  // Null while no worker has it.
  uint64_t sequence = 0;       // Its id on that replica.
  bool unstarted = false;      // It is counted in the replica's `unstarted`.
  int64_t replay_tokens = 0;   // Its part of the replica's `replay_tokens`.

  // Quarantine.
  Suspicion suspicion;
  bool isolated = false;  // It is counted in the replica's `suspects`.

  // Time limits.
  DispatchTime waiting_since;  // Since when no replica could have taken it.
  DispatchTime last_read;      // When its client was last seen to keep up.

  // Metrics.
  std::optional<DispatchTime> first_token;
  DispatchTime last_token;
};

}  // namespace tandem
