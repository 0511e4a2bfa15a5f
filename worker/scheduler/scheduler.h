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
#include "worker/scheduler/inbox.h"
#include "worker/scheduler/prefix_cache.h"
#include "worker/scheduler/prompt_pacer.h"
#include "worker/scheduler/row_budget.h"
#include "worker/scheduler/row_reporter.h"
#include "worker/scheduler/speculation/speculator.h"
#include "worker/scheduler/tenants.h"

namespace tandem {

struct SchedulerLoad {
  int running = 0;
  int waiting = 0;
  // Cache positions that nothing holds, and those in the prefix cache. When the worker is idle they
  // add up to the whole cache.
  int free_tokens = 0;
  int prefix_tokens = 0;
  int cache_tokens = 0;
  // Since the worker started.
  uint64_t passes = 0;
  uint64_t preemptions = 0;
};

// Merges the sequences of all routers into forward passes: a row for each that is decoding, then
// chunks of prompts. API keys take turns. Within a key it admits the oldest first, but short
// prompts may pass long ones. When the cache runs out it drops a sequence and says so, and the
// router opens that one again.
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

  // `send` is called on the thread that steps. With `paces_prompts`, the size of a prompt's chunks,
  // and of a pass while keys share the worker, depends on how long passes take.
  Scheduler(Engine& engine, Inbox& inbox, Send send, bool paces_prompts = false);

  // Steps until the inbox is closed.
  void Run();
  // Receives, schedules, runs one pass and reports. Returns false if there was nothing to do.
  bool Step();

  // These are thread-safe.
  SchedulerLoad load() const;
  Census census() const;
  bool in_step() const { return in_step_; }

 private:
  bool Receive();
  void Watch(SessionId session);
  void Enqueue(Slot& slot);
  bool Dequeue(Slot& slot);
  void Obey(SessionId session, const v1::Order& order);

  PassPlan Schedule();
  bool ScheduleSuspects(PassPlan& plan);
  void ScheduleOthers(PassPlan& plan);
  void AddDecoders(std::span<Slot* const> decoders, PassPlan& plan, int most_rows) const;
  void AddPrompts(Tenant& tenant, PassPlan& plan);
  void LetShortPromptsPass(Tenant& tenant, bool admits, PassPlan& plan);
  void ReserveOrPreempt(Slot& slot);
  // Preempts a sequence that is stalled, or whose key holds far more. False if there is none.
  bool PreemptFor(const Slot& waiter, int64_t Holding::* measure);
  bool Admit(Slot& slot);
  Slot* YoungestStalled() const;
  void Preempt(Slot& slot);
  // Returns the rows that it added.
  int AddChunk(Slot& slot, PassPlan& plan, int most_rows) const;

  void AnnouncePass(const PassPlan& plan);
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
  RowBudget row_budget_;
  Tenants tenants_;
  std::set<Slot*, Older> waiting_suspects_;  // The others wait with their tenants.
  int waiting_ = 0;
  std::map<SessionId, int> waiting_by_session_;
  std::set<SessionId> watchers_;
  std::vector<Slot*> running_;      // Oldest first.
  std::vector<Slot*> turned_away_;  // Ended without having run.
  std::atomic<bool> in_step_ = false;
  uint64_t steps_ = 0;
  uint64_t passes_ = 0;
  uint64_t preemptions_ = 0;

  mutable std::mutex load_mutex_;
  SchedulerLoad load_;
  Census census_;
};

}  // namespace tandem
