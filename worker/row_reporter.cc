#include "worker/row_reporter.h"

#include <array>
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
      slot.logits = slot.logits.Rows(1, slot.logits.rows - 1);
    }
  }
  return true;
}

absl::Status RowReporter::Park(Slot& slot) {
  // Only the row that is drawn from has to wait for the router to compute its mask.
  if (slot.logits.rows > 1) return absl::InvalidArgumentError("a scored token has no mask");
  if (spare_rows_.empty()) {
    ASSIGN_OR_RETURN(slot.parked_logits, backend_.Allocate(slot.logits.size() * sizeof(float)));
  } else {
    slot.parked_logits = std::move(spare_rows_.back());
    spare_rows_.pop_back();
  }
  const Tensor parked = slot.parked_logits->View(1, slot.logits.columns);
  backend_.GatherRows(slot.logits, std::array{0}, parked);
  slot.logits = parked;
  return absl::OkStatus();
}

void RowReporter::Unpark(Slot& slot) {
  if (slot.parked_logits != nullptr) spare_rows_.push_back(std::move(slot.parked_logits));
}

}  // namespace tandem
