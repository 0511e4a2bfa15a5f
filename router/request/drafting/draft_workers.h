#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "proto/runtime/mutex.h"
#include "router/cluster/model_gate.h"
#include "router/cluster/replica_set.h"
#include "router/request/drafting/drafter.h"

namespace tandem {

// Workers that serve a small model with the target's vocabulary. A request's draft is an ordinary
// sequence there, with the request's own seed, so the two models draw with the same noise. It runs
// ahead of the commits for as long as it agrees with them, and is opened again where it does not.
// Thread-safe.
class DraftWorkers {
 public:
  DraftWorkers(const std::vector<std::string>& targets, LinkFactory new_link,
               std::chrono::seconds timeout, int vocab_size);
  // The drafters must be gone.
  ~DraftWorkers() { workers_.Close(); }

  // As ReplicaSet::Tick.
  void Tick() { workers_.Tick(); }
  // `prompt` must outlive the drafter. With `always` it drafts even when drafts do not pay.
  // `on_tokens` is called when it has more to propose. That call holds this object's mutex, so it
  // must neither use nor destroy a drafter.
  std::shared_ptr<Drafter> NewDrafter(std::span<const TokenId> prompt, std::string tenant,
                                      bool always, std::function<void()> on_tokens);

 private:
  class ModelDrafter;

  absl::Status Admit(const v1::ReplicaInfo& info) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnReport(uint64_t sequence, const v1::Report& report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CloseAllOn(Replica& worker) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int vocab_size_;
  Mutex mutex_;  // It guards the drafters too.
  ModelGate gate_ ABSL_GUARDED_BY(mutex_){{}, " (to draft with them, start the router again)"};
  std::unordered_map<uint64_t, ModelDrafter*> drafters_ ABSL_GUARDED_BY(mutex_);  // By sequence.
  uint64_t last_sequence_ ABSL_GUARDED_BY(mutex_) = 0;
  // What drafts have gained less what they cost, in tokens of the target model. Draft workers may
  // share cores with the target, so they get work only while this is not negative.
  double balance_ ABSL_GUARDED_BY(mutex_);
  ReplicaSet workers_;
};

}  // namespace tandem
