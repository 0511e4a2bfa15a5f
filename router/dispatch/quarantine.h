#pragma once

#include <cstdint>
#include <span>

#include "router/dispatch/call.h"

namespace tandem {

// Finds a request that crashes workers by bisection, at little cost to the other requests. A call
// that was in the pass at two deaths is a suspect. The suspects are split into two groups that each
// get passes of their own, and a group that sees another death is split again. A suspect that is
// alone at a death is guilty. One thread at a time.
class Quarantine {
 public:
  // Counts the death of `replica` against the `calls` that it had, which are given oldest first.
  // Returns the call that is now proved guilty, or null.
  Call* BlameDeath(const Replica& replica, std::span<Call* const> calls);

  // Takes back what was counted for a process that has turned out to be alive. Returns whether that
  // leaves a call in a group although it is no longer a suspect.
  static bool WithdrawDeath(uint64_t process_id, Call& call);

  // If a call that has just been placed is in a group, reserves its replica for that group, and
  // has the worker give `sequence` passes apart.
  static void Isolate(Call& call, NewSequence& sequence);
  // Undoes that reservation, if there is one.
  static void EndIsolation(Call& call);
  // Drops the evidence against a running call that has got well past the token of the last death.
  static void ClearIfInnocent(Call& call);

 private:
  uint64_t last_group_ = 0;
};

}  // namespace tandem
