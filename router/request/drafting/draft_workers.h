#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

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
  DraftWorkers(const std::vector<std::string>& targets, const LinkOptions& link,
               std::chrono::seconds silence_limit, int vocab_size);
  // The drafters must be gone.
  ~DraftWorkers() { workers_.Close(); }

  // As ReplicaSet::Tick.
  void Tick() { workers_.Tick(); }
  // `prompt` must outlive the drafter. One that `insists` drafts whatever it gains. `on_tokens` is
  // called when it has more to propose, with a lock held that using or destroying a drafter needs.
  std::shared_ptr<Drafter> NewDrafter(std::span<const TokenId> prompt, std::string tenant,
                                      bool insists, std::function<void()> on_tokens);

 private:
  class ModelDrafter;

  absl::Status Admit(const v1::ReplicaInfo& info);
  void Abandon(Replica& worker);

  const int vocab_size_;
  std::mutex mutex_;  // Guards what follows, and the drafters.
  ModelGate gate_{{}, " (to draft with them, start the router again)"};
  std::unordered_map<uint64_t, ModelDrafter*> drafters_;  // By sequence.
  uint64_t last_sequence_ = 0;
  // What drafts have gained less what they cost, in the target's tokens. Draft workers may share
  // cores with it, so they work only while in credit.
  double balance_;
  ReplicaSet workers_;
};

}  // namespace tandem
