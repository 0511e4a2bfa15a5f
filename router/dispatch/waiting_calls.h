#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "absl/functional/function_ref.h"
#include "router/dispatch/call.h"

namespace tandem {

// The calls that have no replica. Each API key and each group of suspects has its own queue, oldest
// first, and the queues take turns. A call's group must not change while it is here. One thread at
// a time.
class WaitingCalls {
 public:
  // Tries to place a call, and may remove it. Returns false if it must wait for a replica to be
  // free, and with it the rest of its queue.
  using TryPlace = absl::FunctionRef<bool(Call&)>;

  size_t size() const { return size_; }
  bool Contains(const Call& call) const;
  void Add(Call& call);
  // Does nothing if it is not here.
  void Remove(const Call& call);

  // Tries to place a call that is here, unless its queue is held back.
  void PlaceOne(Call& call, TryPlace place);
  // Tries every call, taking one from each queue in turn.
  void PlaceAll(TryPlace place);
  // Whether a call waits for a replica to be free.
  bool held_back() const;

 private:
  // (group, 0) for a group of suspects, and (0, key) for an API key's other calls.
  using QueueId = std::pair<uint64_t, uint64_t>;

  struct Queue {
    std::map<CallId, Call*> calls;
    bool held_back = false;    // One of its calls waits for a replica to be free.
    uint64_t last_served = 0;  // The value of `removals_` when a call last left it.
  };

  static QueueId QueueOf(const Call& call);

  std::map<QueueId, Queue> queues_;  // None is empty.
  size_t size_ = 0;
  uint64_t removals_ = 0;
};

}  // namespace tandem
