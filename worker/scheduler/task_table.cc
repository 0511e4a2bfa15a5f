#include "worker/scheduler/task_table.h"

#include <algorithm>

namespace tandem {

void TaskTable::Apply(SessionId session, const v1::Order& order, TimePoint now) {
  const auto found = tasks_.find({session, order.sequence()});
  if (found == tasks_.end()) {
    // Any other order has crossed the report that ended its sequence.
    if (order.has_open()) Open(session, order, now);
    return;
  }
  Task& task = found->second;
  if (task.ended) return;
  if (order.has_close()) {
    task.ended = true;
  } else if (!order.has_step()) {
    task.Fail(absl::InvalidArgumentError("an open sequence takes only step and close orders"));
  } else if (const absl::Status applied = task.sequence->Apply(order.step(), now); !applied.ok()) {
    task.Fail(applied);
  }
  if (task.ended && StopWaiting(task)) never_run_.push_back(&task);
}

void TaskTable::Open(SessionId session, const v1::Order& order, TimePoint now) {
  Task& task = tasks_[{session, order.sequence()}];
  task.session = session;
  task.id = order.sequence();
  if (!FindVersion(order.open(), task)) {
    task.Drop();  // The order has crossed the news, which its router will have before this report.
    never_run_.push_back(&task);
    return;
  }
  absl::StatusOr<std::unique_ptr<Sequence>> sequence = Sequence::Open(order.open(), engine_, now);
  if (!sequence.ok()) {
    task.Fail(sequence.status());
    never_run_.push_back(&task);
    return;
  }
  task.sequence = *std::move(sequence);
  task.said_in_passes = task.sequence->opened_alone();
  tenants_.Join(task, now);
  if (task.sequence->alone()) {
    waiting_suspects_.insert(&task);
  } else {
    task.tenant->waiting.insert(&task);
    task.tenant->waiting_by_length.insert(&task);
  }
  ++waiting_by_session_[session];
}

bool TaskTable::FindVersion(const v1::OpenOrder& order, Task& task) const {
  if (versions_ == nullptr) return order.adapter_hash().empty();
  const std::string& weights = order.weights_hash();
  if (!weights.empty() && weights != versions_->weights_hash()) return false;
  if (order.adapter_hash().empty()) return true;
  task.adapter = versions_->FindAdapter(order.adapter_hash());
  return task.adapter != nullptr;
}

void TaskTable::EndSession(SessionId session) {
  for (auto at = tasks_.lower_bound({session, 0}); at != tasks_.end(); ++at) {
    Task& task = at->second;
    if (task.session != session) break;
    task.ended = true;
    if (StopWaiting(task)) never_run_.push_back(&task);
  }
}

bool TaskTable::has_suspects() const {
  const auto is_suspect = [](const Task* task) { return task->sequence->alone(); };
  return !waiting_suspects_.empty() || std::ranges::any_of(running_, is_suspect);
}

bool TaskTable::StopWaiting(Task& task) {
  if (task.sequence == nullptr) return false;
  if (task.tenant->waiting.erase(&task) + waiting_suspects_.erase(&task) == 0) return false;
  task.tenant->waiting_by_length.erase(&task);
  if (--waiting_by_session_[task.session] == 0) waiting_by_session_.erase(task.session);
  return true;
}

void TaskTable::StartRunning(Task& task) {
  StopWaiting(task);
  running_.insert(std::ranges::upper_bound(running_, &task, Older()), &task);
}

void TaskTable::Sweep(absl::FunctionRef<void(Task&, bool)> visit) {
  const auto visit_and_forget = [&](Task* task) {
    const bool over = task->passes_in_flight == 0 && (task->ended || task->sequence->finished());
    visit(*task, over);
    if (!over) return false;
    tenants_.Leave(*task);
    tasks_.erase({task->session, task->id});
    return true;
  };
  std::erase_if(running_, visit_and_forget);
  std::erase_if(never_run_, visit_and_forget);
}

void TaskTable::Count(SchedulerLoad& load) const {
  load.running = running_.size();
  for (const auto [session, count] : waiting_by_session_) {
    load.by_session[session] = {count, count};
    load.waiting += count;
  }
  for (const Task* task : running_) ++load.by_session[task->session].sequences;
}

}  // namespace tandem
