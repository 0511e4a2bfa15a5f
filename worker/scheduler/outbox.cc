#include "worker/scheduler/outbox.h"

#include <algorithm>

namespace tandem {
namespace {

// A sequence that waits for a mask or a draft misses a pass now and then. Its router hears that it
// has left the passes only after this many, so that most passes need no announcement.
constexpr int kStepsToLeavePasses = 4;

}  // namespace

void Outbox::OpenSession(SessionId session, std::span<const uint64_t> cached_marks) {
  sessions_.insert(session);
  v1::SessionResponse response;
  response.mutable_cached_marks()->Add(cached_marks.begin(), cached_marks.end());
  send_(session, std::move(response));
}

void Outbox::AddReport(Task& task) {
  if (task.report) *responses_[task.session].add_reports() = *std::exchange(task.report, {});
}

void Outbox::AddCacheChanges(const std::map<uint64_t, bool>& changes) {
  for (const auto [mark, cached] : changes) {
    for (const SessionId session : sessions_) {
      v1::SessionResponse& response = responses_[session];
      (cached ? response.mutable_cached_marks() : response.mutable_evicted_marks())->Add(mark);
    }
  }
}

void Outbox::AddPassMembers(const PassPlan& plan, const TaskTable& tasks, uint64_t step) {
  const bool of_suspects = plan.chunks[0].task->sequence->alone();
  const auto add_if_changed = [&](Task* task) {
    const bool in_pass = task->planned_in == step || task->passes_in_flight > 0;
    if (task->ended || in_pass == task->said_in_passes) return;
    const bool must_be_exact = of_suspects || task->sequence->alone();
    if (!in_pass && !must_be_exact && step - task->planned_in <= kStepsToLeavePasses) return;
    task->said_in_passes = in_pass;
    v1::SessionResponse& response = responses_[task->session];
    (in_pass ? response.mutable_joined_passes() : response.mutable_left_passes())->Add(task->id);
  };
  std::ranges::for_each(tasks.running(), add_if_changed);
  std::ranges::for_each(tasks.waiting_suspects(), add_if_changed);
}

void Outbox::Flush() {
  for (auto& [session, response] : responses_) send_(session, std::move(response));
  responses_.clear();
}

}  // namespace tandem
