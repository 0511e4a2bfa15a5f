#include "router/dispatch/suspects.h"

#include <vector>

namespace tandem {
namespace {

constexpr size_t kDeathsOfASuspect = 2;
// A request that kills workers does so at the same token each time. So one that has got this much
// further is forgiven.
constexpr int kTokensToClear = 16;
// A worker can die before it has said that a request joins the pass. So one that is there at every
// death, and gets no further, counts as in the pass from this death on.
constexpr int kDeathsBesideThatCount = 3;

}  // namespace

bool IsSuspect(const Suspicion& suspicion) { return suspicion.deaths.size() >= kDeathsOfASuspect; }

Call* BlameDeath(const Replica& replica, std::span<Call* const> calls, uint64_t& last_id) {
  std::vector<Call*> blamed;
  for (Call* call : calls) {
    Suspicion& suspicion = call->suspicion;
    suspicion.cleared_at = call->progress.output_length() + kTokensToClear;
    const bool in_pass = replica.in_passes.contains(call->sequence);
    if (!in_pass && !call->holds_replica) ++suspicion.deaths_beside;
    const bool always_there =
        !call->holds_replica && suspicion.deaths_beside >= kDeathsBesideThatCount;
    if (in_pass || always_there) blamed.push_back(call);
  }
  const bool proved =
      blamed.size() == 1 && blamed[0]->holds_replica && IsSuspect(blamed[0]->suspicion);
  for (Call* call : blamed) call->suspicion.deaths.push_back(replica.process_id);
  if (proved) return blamed[0];

  std::erase_if(blamed, [](const Call* call) { return !IsSuspect(call->suspicion); });
  const uint64_t older_half = ++last_id;
  const uint64_t younger_half = ++last_id;
  for (size_t i = 0; i < blamed.size(); ++i) {
    blamed[i]->suspicion.group = 2 * i < blamed.size() ? older_half : younger_half;
  }
  return nullptr;
}

void WithdrawDeath(uint64_t process_id, Suspicion& suspicion) {
  if (process_id != 0) std::erase(suspicion.deaths, process_id);
}

}  // namespace tandem
