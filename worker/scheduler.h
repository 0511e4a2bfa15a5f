#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "engine/engine.h"
#include "worker/inbox.h"
#include "worker/prefix_cache.h"
#include "worker/row_reporter.h"
#include "worker/speculation/speculator.h"

namespace tandem {

// Merges the sequences of all routers into forward passes: a row for each that is decoding, then
// chunks of prompts. It admits the oldest first. When the cache runs out it drops a sequence and
// says so, and the router opens that one again.
class Scheduler {
 public:
  using Send = std::function<void(SessionId, v1::SessionResponse)>;

  // `send` is called on the thread that steps.
  Scheduler(Engine& engine, Inbox& inbox, Send send);

  // Steps until the inbox is closed.
  void Run();
  // Receives, schedules, runs one pass and reports. Returns false if there was nothing to do.
  bool Step();

  // Thread-safe.
  v1::GetLoadResponse load() const;

 private:
  struct Older {
    bool operator()(const Slot* a, const Slot* b) const;
  };

  bool Receive();
  void Obey(SessionId session, const v1::Order& order);

  PassPlan Schedule();
  void ReserveOrPreempt(Slot& slot);
  bool MakeRoomForAState();
  bool AdmitOldest();
  Slot* Victim(bool only_stalled) const;
  void Preempt(Slot& slot);
  static void AddChunk(Slot& slot, PassPlan& plan);

  void RunPass(const PassPlan& plan);
  void Release(Slot& slot);
  void Flush();

  Engine& engine_;
  Inbox& inbox_;
  Send send_;
  PrefixCache prefixes_;
  RowReporter reporter_;
  Speculator speculator_;
  std::map<std::pair<SessionId, uint64_t>, Slot> slots_;
  std::set<Slot*, Older> waiting_;
  std::vector<Slot*> running_;      // Oldest first.
  std::vector<Slot*> turned_away_;  // Ended without having run.
  uint64_t passes_ = 0;
  uint64_t preemptions_ = 0;

  mutable std::mutex load_mutex_;
  v1::GetLoadResponse load_;
};

}  // namespace tandem
