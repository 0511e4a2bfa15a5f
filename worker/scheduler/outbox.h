#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "worker/scheduler/pass_plan.h"
#include "worker/scheduler/task_table.h"

namespace tandem {

// Gathers what the scheduler has to tell each router into one message.
class Outbox {
 public:
  using Send = std::function<void(SessionId, v1::SessionResponse)>;

  explicit Outbox(Send send) : send_(std::move(send)) {}

  // A new session hears at once which prefixes are cached, and from then on of every change.
  void OpenSession(SessionId session, std::span<const uint64_t> cached_marks);
  void CloseSession(SessionId session) { sessions_.erase(session); }

  // Takes the task's report, if it has one.
  void AddReport(Task& task);
  void AddCacheChanges(const std::map<uint64_t, bool>& changes);
  // Names the tasks that join or leave the passes with the one planned in `step`. A router must
  // hear of them before that runs, to know whom to blame if the worker dies in it.
  void AddPassMembers(const PassPlan& plan, const TaskTable& tasks, uint64_t step);

  void Flush();

 private:
  const Send send_;
  std::set<SessionId> sessions_;
  std::map<SessionId, v1::SessionResponse> responses_;
};

}  // namespace tandem
