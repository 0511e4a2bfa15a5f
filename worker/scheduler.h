#pragma once

#include <atomic>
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
#include "worker/prompt_pacer.h"
#include "worker/row_reporter.h"
#include "worker/speculation/speculator.h"

namespace tandem {

// Merges the sequences of all routers into forward passes: a row for each that is decoding, then
// chunks of prompts. It admits the oldest first, but short prompts may pass long ones. When the
// cache runs out it drops a sequence and says so, and the router opens that one again.
class Scheduler {
 public:
  using Send = std::function<void(SessionId, v1::SessionResponse)>;

  struct Count {
    int sequences = 0;
    int waiting = 0;
  };

  struct Census {
    uint64_t steps = 0;
    Count all;
    std::map<SessionId, Count> by_session;
    int held_tokens = 0;
  };

  // `send` is called on the thread that steps. With `paces_prompts`, the size of a prompt's chunks
  // depends on how long passes take.
  Scheduler(Engine& engine, Inbox& inbox, Send send, bool paces_prompts = false);

  // Steps until the inbox is closed.
  void Run();
  // Receives, schedules, runs one pass and reports. Returns false if there was nothing to do.
  bool Step();

  // These are thread-safe.
  v1::GetLoadResponse load() const;
  Census census() const;
  bool in_step() const { return in_step_; }

 private:
  struct Older {
    bool operator()(const Slot* a, const Slot* b) const;
  };

  struct Shorter {
    bool operator()(const Slot* a, const Slot* b) const;
  };

  bool Receive();
  void Watch(SessionId session);
  void Enqueue(Slot& slot);
  bool Dequeue(Slot& slot);
  void Obey(SessionId session, const v1::Order& order);

  PassPlan Schedule();
  bool ScheduleAlone(PassPlan& plan);
  int CountPrompts() const;
  void LetShortPromptsPass(PassPlan& plan);
  void ReserveOrPreempt(Slot& slot);
  bool MakeRoomForAState();
  bool Admit(Slot& slot);
  Slot* Victim(bool only_stalled) const;
  void Preempt(Slot& slot);
  // Returns the rows that it added.
  int AddChunk(Slot& slot, PassPlan& plan, int most_rows) const;

  void RunPass(const PassPlan& plan);
  void Observe(const PassPlan& plan, std::chrono::duration<double> time);
  void Release(Slot& slot);
  void Flush();
  void Publish();

  Engine& engine_;
  Inbox& inbox_;
  Send send_;
  PrefixCache prefixes_;
  RowReporter reporter_;
  Speculator speculator_;
  const bool paces_prompts_;
  PromptPacer pacer_{speculator_.costs()};
  std::map<std::pair<SessionId, uint64_t>, Slot> slots_;
  std::set<Slot*, Older> waiting_;
  std::set<Slot*, Shorter> waiting_by_length_;
  std::map<SessionId, int> waiting_by_session_;
  std::set<SessionId> watchers_;
  bool short_of_memory_ = false;    // For the oldest that waits.
  std::vector<Slot*> running_;      // Oldest first.
  std::vector<Slot*> turned_away_;  // Ended without having run.
  std::atomic<bool> in_step_ = false;
  uint64_t steps_ = 0;
  uint64_t passes_ = 0;
  uint64_t preemptions_ = 0;

  mutable std::mutex load_mutex_;
  v1::GetLoadResponse load_;
  Census census_;
};

}  // namespace tandem
