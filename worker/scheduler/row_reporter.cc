#include "worker/scheduler/row_reporter.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/status/status_macros.h"

namespace tandem {

bool RowReporter::Start(std::span<Task* const> tasks) {
  std::vector<Tensor> rows;
  std::vector<RowJob> jobs;
  for (Task* task : tasks) {
    if (task->ended || task->logits.rows == 0) continue;
    const int room = engine_.info().max_logit_rows - static_cast<int>(jobs.size());
    const int most = std::min(task->logits.rows, room);
    for (const RowJob& job : task->sequence->NextJobs(most, whole_drafts_)) {
      task->last_job = jobs.size();
      ++task->rows_in_flight;
      owners_.push_back(task);
      jobs.push_back(job);
      rows.push_back(task->logits.Rows(0, 1));
      task->logits = task->logits.Rows(1, task->logits.rows - 1);
    }
  }
  if (jobs.empty()) return false;
  pending_ = engine_.StartLogits(rows, jobs);
  return true;
}

void RowReporter::Collect() {
  if (owners_.empty()) return;
  const absl::StatusOr<std::vector<ProcessedRow>> results = pending_();
  for (size_t i = 0; i < owners_.size(); ++i) {
    Task& task = *owners_[i];
    if (task.ended || task.rows_in_flight == 0) continue;
    --task.rows_in_flight;
    if (!results.ok()) {
      task.Fail(results.status());
    } else if (const ProcessedRow& row = (*results)[i]; row.fault != RowFault::kNone) {
      task.Fail(absl::FailedPreconditionError(Describe(row.fault)));
    } else {
      Take(task, row);
    }
  }
  owners_.clear();
}

void RowReporter::Finish(std::span<Task* const> tasks) {
  do {
    Collect();
  } while (Start(tasks));
}

void RowReporter::Take(Task& task, const ProcessedRow& row) {
  Sequence& sequence = *task.sequence;
  const bool ran_ahead = sequence.expects_winner() && task.state->length() > sequence.next_row();
  *task.Report().add_rows() = sequence.Take(row);
  if (ran_ahead && sequence.tokens().size() == task.state->length() &&
      sequence.tokens().back() != BestCandidate(row)) {
    // The device went on with another token than the host drew, so the state is of no use.
    task.state = nullptr;
    task.Drop();
  }
  if (!task.awaits_commit || sequence.draft_holds()) return;

  // The draft has ended, or this token of it was wrong and the rows after it do not count.
  task.logits = {};
  task.rows_in_flight = 0;
  task.awaits_commit = false;
  // The last winner has had no row yet.
  const int kept = static_cast<int>(sequence.tokens().size()) - 1 - task.state->length();
  const absl::Status committed = engine_.cache().Commit(*task.state, std::max(kept, 0));
  if (!committed.ok()) task.Fail(committed);
}

void RowReporter::Park(std::span<Task* const> tasks) {
  for (Task* task : tasks) {
    if (task->ended || task->logits.rows == 0) {
      Unpark(*task);
    } else if (task->parked_logits == nullptr) {
      if (const absl::Status parked = Park(*task); !parked.ok()) task->Fail(parked);
    }
  }
}

absl::Status RowReporter::Park(Task& task) {
  // Only rows that are drawn from have to wait for the router to compute their masks.
  if (task.logits.rows > 1 && !task.awaits_commit) {
    return absl::InvalidArgumentError("a scored token has no mask");
  }
  task.parked_capacity = std::bit_ceil<unsigned>(task.logits.rows);
  if (auto spare = spare_rows_.extract(task.parked_capacity)) {
    task.parked_logits = std::move(spare.mapped());
  } else {
    ASSIGN_OR_RETURN(
        task.parked_logits,
        engine_.backend().Allocate(sizeof(float) * task.parked_capacity * task.logits.columns));
  }
  const Tensor parked = task.parked_logits->View(task.logits.rows, task.logits.columns);
  engine_.backend().CopyColumns(task.logits, 0, parked, 0, parked.columns);
  task.logits = parked;
  return absl::OkStatus();
}

void RowReporter::Unpark(Task& task) {
  if (task.parked_logits != nullptr) {
    spare_rows_.emplace(task.parked_capacity, std::move(task.parked_logits));
  }
}

}  // namespace tandem
