#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "router/dispatch/call.h"
#include "router/dispatch/key_shares.h"

namespace tandem {

struct AdmissionLimits {
  int max_queue = 1024;  // For each replica, and for the requests that have none.
  int max_requests = 65536;
  // With API keys, a key that holds no more than its share is let in past either limit.
  bool has_api_keys = false;
};

// Decides whether the router has room for another call. One thread at a time.
class Admission {
 public:
  explicit Admission(const AdmissionLimits& limits) : limits_(limits) {}

  bool draining() const { return draining_; }
  void Drain() { draining_ = true; }

  // The stages of a call. It is queued from OnPrepared until OnStarted or OnEnded.
  void OnRegistered(const Call& call);
  void OnPrepared(Call& call);
  void OnStarted(Call& call);
  void OnEnded(Call& call);

  // Fails if the router drains, or if the call that `key` has just registered is one too many.
  absl::Status CheckRoom(uint64_t key) const;
  // Fails if a new call is one too many among the `waiting` calls that have no replica.
  absl::Status CheckQueue(const Call& call, size_t waiting) const;
  // The length of a replica's queue at which a new call may not join it, or 0 for no limit.
  int QueueLimitFor(const Call& call) const;

 private:
  const AdmissionLimits limits_;
  bool draining_ = false;
  int calls_ = 0;
  KeyShares calls_by_key_;
  KeyShares queued_by_key_;
};

}  // namespace tandem
