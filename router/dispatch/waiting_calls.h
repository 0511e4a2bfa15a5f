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
  using Placer = absl::FunctionRef<bool(Call&)>;

  size_t size() const { return size_; }
  bool Contains(const Call& call) const;
  void Add(Call& call);
  // Does nothing if it is not here.
  void Remove(const Call& call);

  // Offers a call that is here, unless an older one of its queue must wait.
  void PlaceOne(Call& call, Placer place);
  void PlaceAll(Placer place);
  // Whether a call waits for a replica to be free.
  bool held_back() const;

 private:
  using QueueId = std::pair<uint64_t, uint64_t>;  // A group of suspects or 0, and else a key.

  struct Queue {
    std::map<uint64_t, Call*> calls;
    bool held_back = false;
    uint64_t last_served = 0;
  };

  static QueueId QueueOf(const Call& call);

  std::map<QueueId, Queue> queues_;  // None is empty.
  size_t size_ = 0;
  uint64_t removals_ = 0;
};

}  // namespace tandem
