#include "worker/scheduler/row_reporter.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "absl/status/status_macros.h"

namespace tandem {

bool RowReporter::Process(std::span<Slot* const> slots) {
  bool progressed = false;
  while (ProcessWave(slots)) progressed = true;
  for (Slot* slot : slots) {
    if (slot->ended || slot->logits.rows == 0) {
      Unpark(*slot);
    } else if (slot->parked_logits == nullptr) {
      if (const absl::Status parked = Park(*slot); !parked.ok()) slot->Fail(parked);
    }
  }
  return progressed;
}

// A row under a policy depends on the row before it, so a wave has one such row for each sequence.
bool RowReporter::ProcessWave(std::span<Slot* const> slots) {
  std::vector<Slot*> owners;
  std::vector<Tensor> rows;
  std::vector<RowJob> jobs;
  for (Slot* slot : slots) {
    const Sequence& sequence = *slot->sequence;
    if (slot->ended || sequence.awaits_mask()) continue;
    for (int row = 0; row < slot->logits.rows; ++row) {
      if (row > 0 && !sequence.IsPromptRow(sequence.next_row() + row)) break;
      owners.push_back(slot);
      rows.push_back(slot->logits.Rows(row, 1));
      jobs.push_back(sequence.Job(sequence.next_row() + row));
    }
  }
  if (jobs.empty()) return false;

  const absl::StatusOr<std::vector<ProcessedRow>> results = backend_.ProcessLogits(rows, jobs);
  for (size_t i = 0; i < owners.size(); ++i) {
    Slot& slot = *owners[i];
    if (slot.ended) continue;
    if (!results.ok()) {
      slot.Fail(results.status());
    } else if (const ProcessedRow& row = (*results)[i]; row.fault != RowFault::kNone) {
      slot.Fail(absl::FailedPreconditionError(Describe(row.fault)));
    } else {
      *slot.Report().add_rows() = slot.sequence->Take(row);
      Advance(slot);
    }
  }
  return true;
}

// Drops the row that was taken, and with the first wrong token of a draft, all rows after it.
void RowReporter::Advance(Slot& slot) {
  slot.logits = slot.logits.Rows(1, slot.logits.rows - 1);
  if (!slot.awaits_commit || slot.sequence->draft_holds()) return;
  slot.logits = {};
  slot.awaits_commit = false;
  // The last winner has had no row yet.
  const int kept = static_cast<int>(slot.sequence->tokens().size()) - 1 - slot.state->length();
  if (const absl::Status status = engine_.Commit(*slot.state, std::max(kept, 0)); !status.ok()) {
    slot.Fail(status);
  }
}

absl::Status RowReporter::Park(Slot& slot) {
  // Only rows that are drawn from have to wait for the router to compute their masks.
  if (slot.logits.rows > 1 && !slot.awaits_commit) {
    return absl::InvalidArgumentError("a scored token has no mask");
  }
  slot.parked_capacity = std::bit_ceil<unsigned>(slot.logits.rows);
  if (auto spare = spare_rows_.extract(slot.parked_capacity)) {
    slot.parked_logits = std::move(spare.mapped());
  } else {
    ASSIGN_OR_RETURN(slot.parked_logits,
                     backend_.Allocate(sizeof(float) * slot.parked_capacity * slot.logits.columns));
  }
  const Tensor parked = slot.parked_logits->View(slot.logits.rows, slot.logits.columns);
  backend_.CopyColumns(slot.logits, 0, parked, 0, parked.columns);
  slot.logits = parked;
  return absl::OkStatus();
}

void RowReporter::Unpark(Slot& slot) {
  if (slot.parked_logits != nullptr) {
    spare_rows_.emplace(slot.parked_capacity, std::move(slot.parked_logits));
  }
}

}  // namespace tandem
