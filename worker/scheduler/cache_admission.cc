#include "worker/scheduler/cache_admission.h"

#include <algorithm>
#include <ranges>

#include "absl/status/status_macros.h"

namespace tandem {

// A sequence may be its own victim. Even alone that makes progress: opened again, it shares the
// cached blocks that it had computed a second time.
void CacheAdmission::ReserveForRunning(TimePoint now) {
  for (Task* task : tasks_.running()) {
    if (task->ended) Release(*task);
  }
  tasks_.tenants().CountHoldings(tasks_.running());
  for (Task* task : tasks_.running()) {
    if (task->rows_wanted() <= 0) continue;
    while (!task->ended && !prefixes_.Reserve(*task->state, task->sequence->wanted_length())) {
      Task* victim = YoungestStalled(now);
      if (victim == nullptr)
        victim = Tenants::YoungestOfLargest(tasks_.running(), &Holding::tokens);
      Preempt(*victim);
    }
  }
}

bool CacheAdmission::Admit(Task& task, TimePoint now) {
  const int most_states = cache_.info().max_running;
  const auto has_state = [](const Task* other) { return other->state != nullptr; };
  const bool all_states_taken =
      most_states > 0 && std::ranges::count_if(tasks_.running(), has_state) >= most_states;
  if (all_states_taken && !PreemptFor(task, &Holding::sequences, now)) return false;

  const absl::Status started = StartState(task);
  while (started.ok() && !prefixes_.Reserve(*task.state, task.sequence->tokens().size())) {
    if (PreemptFor(task, &Holding::tokens, now)) continue;
    task.state = nullptr;
    return false;
  }
  tasks_.StartRunning(task);
  if (started.ok()) {
    Tenants::Hold(task);
    task.Report().set_cached_tokens(task.state->length());
  } else {
    task.state = nullptr;
    task.Fail(started);
  }
  return true;
}

absl::Status CacheAdmission::StartState(Task& task) {
  const Sequence& sequence = *task.sequence;
  const std::span<const TokenId> reusable = sequence.tokens().first(sequence.reusable_length());
  ASSIGN_OR_RETURN(task.state, cache_.NewState(task.adapter ? *task.adapter : kNoAdapter));
  ASSIGN_OR_RETURN(const int matched,
                   prefixes_.Restore(sequence.cache_scope(), reusable, *task.state));
  task.shared_prefix = matched > task.state->length() ? matched : 0;
  return absl::OkStatus();
}

void CacheAdmission::Release(Task& task) {
  if (task.state == nullptr) return;
  prefixes_.Insert(task.sequence->cache_scope(), task.sequence->tokens(), *task.state);
  task.state = nullptr;
}

bool CacheAdmission::PreemptFor(const Task& waiter, int64_t Holding::* measure, TimePoint now) {
  Task* victim = YoungestStalled(now);
  if (victim == nullptr) victim = Tenants::VictimFor(waiter, tasks_.running(), measure);
  if (victim != nullptr) Preempt(*victim);
  return victim != nullptr;
}

Task* CacheAdmission::YoungestStalled(TimePoint now) const {
  for (Task* task : tasks_.running() | std::views::reverse) {
    if (!task->ended && task->sequence->stalled(now)) return task;
  }
  return nullptr;
}

void CacheAdmission::Preempt(Task& task) {
  ++preemptions_;
  Tenants::Release(task);
  task.Drop();
  Release(task);
}

}  // namespace tandem
