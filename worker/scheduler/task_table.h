#pragma once

#include <map>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "engine/engine_info.h"
#include "worker/scheduler/scheduler_load.h"
#include "worker/scheduler/tenants.h"

namespace tandem {

// Owns the tasks, applies the routers' orders to them, and knows which wait and which run.
class TaskTable {
 public:
  // Both must outlive it. Without `versions` it has only the base model.
  explicit TaskTable(const EngineInfo& engine, const ServedVersions* versions = nullptr)
      : engine_(engine), versions_(versions) {}

  bool empty() const { return tasks_.empty(); }

  void Apply(SessionId session, const v1::Order& order, TimePoint now);
  void EndSession(SessionId session);

  // Oldest first. Those that have ended stay until Sweep, and while they are in a pass in flight.
  std::span<Task* const> running() const { return running_; }
  // The other waiting tasks are listed by their tenants.
  const std::set<Task*, Older>& waiting_suspects() const { return waiting_suspects_; }
  bool has_suspects() const;
  Tenants& tenants() { return tenants_; }

  // Moves a waiting task among the running ones.
  void StartRunning(Task& task);
  // Calls `visit` for each task that runs or has ended, and then forgets it if it is `over`.
  void Sweep(absl::FunctionRef<void(Task& task, bool over)> visit);
  // Fills in the numbers of sequences.
  void Count(SchedulerLoad& load) const;

 private:
  void Open(SessionId session, const v1::Order& order, TimePoint now);
  // Gives the task its adapter. Returns false if that or the order's weights are not loaded.
  bool FindVersion(const v1::OpenOrder& order, Task& task) const;
  // Returns whether it was waiting.
  bool StopWaiting(Task& task);

  const EngineInfo& engine_;
  const ServedVersions* const versions_;
  std::map<std::pair<SessionId, uint64_t>, Task> tasks_;
  Tenants tenants_;
  std::set<Task*, Older> waiting_suspects_;
  std::map<SessionId, int> waiting_by_session_;
  std::vector<Task*> running_;
  std::vector<Task*> never_run_;  // They have ended.
};

}  // namespace tandem
