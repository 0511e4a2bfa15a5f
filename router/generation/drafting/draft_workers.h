#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "router/cluster/replica_link.h"
#include "router/generation/drafting/drafter.h"

namespace tandem {

// Workers that serve a small model with the target's vocabulary. A request's draft is an ordinary
// sequence there, with the request's own seed, so the two models draw with the same noise. It runs
// ahead of the commits for as long as it agrees with them, and is opened again where it does not.
class DraftWorkers {
 public:
  // `mutex` guards this and its drafters: handlers take it, and all other callers must hold it.
  DraftWorkers(const std::vector<std::string>& addresses, int vocab_size,
               std::chrono::seconds timeout, std::mutex& mutex);
  // The drafters must be gone, and the mutex free.
  ~DraftWorkers();

  // Starts a stream to each that has none. It needs no mutex.
  void Connect();
  // One that `insists` drafts whatever it gains. `on_tokens` is called when it has more to propose,
  // and may destroy it.
  std::shared_ptr<Drafter> NewDrafter(std::span<const TokenId> prompt, bool insists,
                                      std::function<void()> on_tokens);

 private:
  class ModelDrafter;

  struct Worker {
    std::string address;
    int most_tokens = 0;  // In one sequence. 0 while it is not ready.
    std::unordered_map<uint64_t, ModelDrafter*> drafters;  // By sequence.
    std::unique_ptr<ReplicaLink> link;
  };

  void OnResponse(Worker& worker, const v1::SessionResponse& response);
  void OnLost(Worker& worker);

  const int vocab_size_;
  std::mutex& mutex_;
  std::vector<Worker> workers_;
  uint64_t last_sequence_ = 0;
  // What drafts have gained less what they cost, in the target's tokens. Draft workers may share
  // cores with it, so they work only while in credit.
  double balance_;
};

}  // namespace tandem
