#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "router/cluster/replica_set.h"
#include "router/generation/drafting/drafter.h"

namespace tandem {

// Workers that serve a small model with the target's vocabulary. A request's draft is an ordinary
// sequence there, with the request's own seed, so the two models draw with the same noise. It runs
// ahead of the commits for as long as it agrees with them, and is opened again where it does not.
class DraftWorkers {
 public:
  // `mutex` guards this and its drafters: handlers take it, and all other callers must hold it.
  DraftWorkers(const std::vector<std::string>& targets, const LinkOptions& link,
               std::chrono::seconds silence_limit, int vocab_size, bool has_tenants,
               std::mutex& mutex);
  // The drafters must be gone, and the mutex free.
  ~DraftWorkers() { workers_.Close(); }

  // As ReplicaSet::Tick.
  void Tick() { workers_.Tick(); }
  // One that `insists` drafts whatever it gains. `on_tokens` is called when it has more to propose,
  // and may destroy it.
  std::shared_ptr<Drafter> NewDrafter(std::span<const TokenId> prompt, std::string tenant,
                                      bool insists, std::function<void()> on_tokens);

 private:
  class ModelDrafter;

  void Abandon(Replica& worker);

  const int vocab_size_;
  std::unordered_map<uint64_t, ModelDrafter*> drafters_;  // By sequence.
  uint64_t last_sequence_ = 0;
  // What drafts have gained less what they cost, in the target's tokens. Draft workers may share
  // cores with it, so they work only while in credit.
  double balance_;
  ReplicaSet workers_;
};

}  // namespace tandem
