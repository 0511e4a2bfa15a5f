#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "router/cluster/replica_link.h"

namespace tandem {

// What a router knows of one replica. The mutex of its ReplicaSet guards it.
struct Replica {
  bool ready() const { return info.has_value(); }
  // It drains, or has left DNS. It still serves, but should get no new work.
  bool leaving() const { return !listed || heartbeat.draining(); }
  bool takes_new_work() const { return ready() && !leaving() && lag.empty(); }
  bool takes_updates() const { return ready() && info->takes_updates(); }

  // How its load or check of the version with this id ended. Null if that has not ended.
  const v1::LoadResult* FindResult(uint64_t id) const {
    for (const auto* results : {&holdings.adapters(), &holdings.weights()}) {
      for (const v1::LoadResult& result : *results) {
        if (result.version().id() == id) return &result;
      }
    }
    return nullptr;
  }

  // All its sequences, and those that it has not started. This router's own are known at once, and
  // those of other routers from the last heartbeat.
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
  bool listed = true;                   // Discovery still finds it.
  std::optional<v1::ReplicaInfo> info;  // Its greeting, while it is connected and admitted.
  std::string fingerprint;              // Of its numeric class.
  uint64_t process_id = 0;              // From its last `info`.
  std::string refusal;                  // Why it is not used, though it answers.
  v1::Heartbeat heartbeat;              // The last one.
  int silent_ticks = 0;                 // Since it last sent anything.
  // The hashes of the prefixes that it has cached (see PrefixMarker).
  absl::flat_hash_set<uint64_t> marks;

  // What it holds (see Versions).
  v1::Holdings holdings;                              // The last.
  std::map<std::string, std::string> start_adapters;  // The hashes of its --lora-modules, by name.
  absl::flat_hash_set<std::string> adapters;          // The hashes of all that it has loaded.
  std::string lag;             // Why it lacks the weights for new requests; empty if it has them.
  uint64_t wishes_serial = 0;  // Of the last Wanted that it was sent in this session.

  // This router's sequences there, each with the id of the call or the drafter that owns it.
  absl::flat_hash_map<uint64_t, uint64_t> owners;
  // Those that have rows in its current passes. They get the blame if it dies.
  absl::flat_hash_set<uint64_t> in_passes;
  int unstarted = 0;           // How many have sent no report yet.
  int64_t replay_tokens = 0;   // The tokens of those that migrated here and have sent no row yet.
  int suspects = 0;            // How many are in quarantine. While any is, no others are added.
  uint64_t suspect_group = 0;  // The group that those belong to.
  // A count of the calls placed here, which decays with each placement anywhere.
  double recent_placements = 0;
  uint64_t completion_tokens = 0;  // Committed from it since it was found.
};

}  // namespace tandem
