#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "router/cluster/replica_link.h"

namespace tandem {

// What a router knows of one replica.
struct Replica {
  // It serves, but should get no new work.
  bool leaving() const { return !listed || heartbeat.draining(); }
  // These count the work of all routers. This one's own is known at once, and the rest by the
  // heartbeat.
  int64_t load() const { return std::ssize(owners) + heartbeat.others(); }
  int64_t queue() const { return unstarted + int64_t{heartbeat.others_waiting()}; }

  std::vector<uint64_t> SortedOwners() const {
    std::vector<uint64_t> sorted(owners.size());
    std::ranges::transform(owners, sorted.begin(), [](const auto& entry) { return entry.second; });
    std::ranges::sort(sorted);
    return sorted;
  }

  void Send(uint64_t sequence, v1::Order order) const {
    order.set_sequence(sequence);
    link->Send(std::move(order));
  }
  void Close(uint64_t sequence) {
    owners.erase(sequence);
    in_passes.erase(sequence);
    v1::Order order;
    order.mutable_close();
    Send(sequence, std::move(order));
  }

  std::string address;
  std::unique_ptr<ReplicaLink> link;
  bool listed = true;
  std::optional<v1::ReplicaInfo> info;  // Set while it is ready.
  std::string fingerprint;
  uint64_t process_id = 0;  // From its last `info`.
  std::string refusal;      // Why it is not used, though it answers.
  v1::Heartbeat heartbeat;
  int silent_ticks = 0;
  absl::flat_hash_set<uint64_t> marks;             // Of the prefixes that it has cached.
  absl::flat_hash_map<uint64_t, uint64_t> owners;  // Of this router's sequences there.

  // Of those sequences.
  int unstarted = 0;
  int64_t replay_tokens = 0;  // In replays that have given no row yet.
  absl::flat_hash_set<uint64_t> in_passes;
  int suspects = 0;  // All are of `suspect_group`.
  uint64_t suspect_group = 0;
  double recent = 0;  // Placements, fading.
};

}  // namespace tandem
