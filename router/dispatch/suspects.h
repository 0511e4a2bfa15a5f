#pragma once

#include <cstdint>
#include <span>

#include "router/dispatch/call.h"

namespace tandem {

// Finds a request that kills workers, at little cost to the others. A request that was in the pass
// at two deaths is a suspect. The suspects are split in two groups that each get passes of their
// own, and a group that sees another death is split again.
//
// Counts the death of `replica` against the `calls` that it had, oldest first. New groups get ids
// above `last_id`, which is raised. Returns the call that is proved guilty, or null.
Call* BlameDeath(const Replica& replica, std::span<Call* const> calls, uint64_t& last_id);

// Takes back what was counted for a process that has turned out to be alive.
void WithdrawDeath(uint64_t process_id, Suspicion& suspicion);

// Whether enough deaths count against it for it to be kept apart.
bool IsSuspect(const Suspicion& suspicion);

}  // namespace tandem
