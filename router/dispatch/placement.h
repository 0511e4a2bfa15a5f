#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "router/cluster/replica.h"

namespace tandem {

// What a call needs of a replica.
struct Demand {
  std::span<const uint64_t> marks;         // The hashes of its prompt's prefixes, shortest first.
  std::string_view preferred_fingerprint;  // Empty if it has no numeric class yet.
  std::string_view required_fingerprint;   // Empty if it may run in any class.
  // The hashes of its weights, which is empty until it has begun, and of its adapter, if any.
  std::string_view weights;
  std::string_view adapter;
  // Fails, naming the limit, if the request is too large for a replica.
  absl::FunctionRef<absl::Status(const v1::ReplicaInfo&)> check_fit;
  int64_t max_queue = 0;  // 0 if it may join a queue of any length.
  // For a call that migrates: the tokens that must be computed again before its answer goes on.
  int64_t replay_tokens = 0;
  // Unless 0, it may be what crashed its last replicas, and shares one only with this group.
  uint64_t suspect_group = 0;
  bool avoid_leaving = false;  // It must not go to a replica that is leaving.
};

struct PlacementResult {
  Replica* replica = nullptr;
  // Why there is no replica. OK means that one will do once it has finished with its replays or its
  // suspects.
  absl::Status refusal;
};

// The replica with the longest cached prefix, among those that are not much busier than the least
// busy one. It stays within the request's numeric class if that has a replica.
PlacementResult ChooseReplica(std::list<Replica>& replicas, const Demand& demand);

// Makes a placement count as load for a while. Otherwise requests that come one at a time would all
// go to one replica, and use only its cache.
void CountPlacement(std::list<Replica>& replicas, Replica& chosen);

}  // namespace tandem
