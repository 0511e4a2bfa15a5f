#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "router/cluster/replica.h"

namespace tandem {

// What a request needs of a replica.
struct Demand {
  std::span<const uint64_t> marks;    // Of its prompt.
  std::string_view last_fingerprint;  // The class that it prefers, if any.
  std::string_view required_fingerprint;
  // Fails, naming the limit, if the request is too large for a replica.
  absl::FunctionRef<absl::Status(const v1::ReplicaInfo&)> check_fit;
  int64_t max_queue = 0;  // 0 if it may join a queue of any length.
  // If it is moving, and its stream waits for them to be computed again.
  int64_t replay_tokens = 0;
  // Unless 0, it may be what crashed its last replicas, and shares one only with this group.
  uint64_t suspect_group = 0;
  bool avoid_leaving = false;
};

struct Choice {
  Replica* replica = nullptr;
  // Without a replica: OK if one will do once its replays or its suspects are through.
  absl::Status refusal;
};

// The replica with the longest cached prefix, among those that are not much busier than the least
// busy one. It stays within the request's numeric class if that has a replica.
Choice ChooseReplica(std::list<Replica>& replicas, const Demand& demand);

// Load alone would send requests that come one at a time all to one replica, and one cache.
void CountPlacement(std::list<Replica>& replicas, Replica& chosen);

}  // namespace tandem
