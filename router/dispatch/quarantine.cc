#include "router/dispatch/quarantine.h"

#include <vector>

namespace tandem {
namespace {

constexpr size_t kDeathsOfASuspect = 2;
// A request that crashes workers does so at the same token each time. So one that has got this many
// tokens further is innocent.
constexpr int kTokensToClear = 16;
// A worker can die before it has said that a request joins the pass. So a request that is on the
// worker at this many deaths, and gets no further, counts as in the pass from then on.
constexpr int kDeathsOutsidePassThatCount = 3;

bool IsSuspect(const Call* call) { return call->suspicion.deaths.size() >= kDeathsOfASuspect; }

}  // namespace

Call* Quarantine::BlameDeath(const Replica& replica, std::span<Call* const> calls) {
  std::vector<Call*> blamed;
  for (Call* call : calls) {
    Suspicion& suspicion = call->suspicion;
    suspicion.cleared_at = call->progress.output_length() + kTokensToClear;
    const bool in_pass = replica.in_passes.contains(call->sequence);
    if (!in_pass && !call->isolated) ++suspicion.deaths_outside_pass;
    const bool always_there =
        !call->isolated && suspicion.deaths_outside_pass >= kDeathsOutsidePassThatCount;
    if (in_pass || always_there) blamed.push_back(call);
  }
  const bool proved = blamed.size() == 1 && blamed[0]->isolated && IsSuspect(blamed[0]);
  for (Call* call : blamed) call->suspicion.deaths.push_back(replica.process_id);
  if (proved) return blamed[0];

  std::erase_if(blamed, [](const Call* call) { return !IsSuspect(call); });
  const uint64_t older_half = ++last_group_;
  const uint64_t younger_half = ++last_group_;
  for (size_t i = 0; i < blamed.size(); ++i) {
    blamed[i]->suspicion.group = 2 * i < blamed.size() ? older_half : younger_half;
  }
  return nullptr;
}

bool Quarantine::WithdrawDeath(uint64_t process_id, Call& call) {
  if (call.suspicion.deaths.empty()) return false;
  if (process_id != 0) std::erase(call.suspicion.deaths, process_id);
  return call.suspicion.group != 0 && !IsSuspect(&call);
}

void Quarantine::Isolate(Call& call, NewSequence& sequence) {
  const uint64_t group = call.suspicion.group;
  if (group == 0) return;
  call.isolated = true;
  ++call.replica->suspects;
  call.replica->suspect_group = group;
  call.replica->in_passes.insert(call.sequence);
  sequence.suspect_group = group;
  sequence.alone_until = call.suspicion.cleared_at;
}

void Quarantine::EndIsolation(Call& call) {
  if (call.isolated) --call.replica->suspects;
  call.isolated = false;
}

void Quarantine::ClearIfInnocent(Call& call) {
  if (call.replica == nullptr || call.progress.output_length() < call.suspicion.cleared_at) return;
  call.suspicion = {};
  EndIsolation(call);
}

}  // namespace tandem
