#include "engine/cache/fixed_store.h"

#include <algorithm>
#include <map>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/cache/paged_state.h"

namespace tandem {

FixedStore::FixedStore(Backend& backend, const MemoryPlan& plan)
    : backend_(backend),
      block_tokens_(plan.info.block_tokens),
      max_sequences_(plan.info.max_sequences),
      journal_records_(plan.info.max_tentative_rows),
      slot_stride_(plan.slot_stride),
      pool_(plan.slots()) {}

absl::StatusOr<std::unique_ptr<FixedStore>> FixedStore::Create(Backend& backend,
                                                               const MemoryPlan& plan,
                                                               int record_columns) {
  std::unique_ptr<FixedStore> store(new FixedStore(backend, plan));
  ASSIGN_OR_RETURN(store->slots_, backend.Allocate(plan.slots() * plan.slot_stride));
  ASSIGN_OR_RETURN(store->journal_, backend.Allocate(sizeof(float) * store->journal_records_ *
                                                     std::max(record_columns, 1)));
  return store;
}

absl::Status FixedStore::Join(PagedState& state) {
  if (states_.size() == max_sequences_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "all ", max_sequences_, " slots of fixed state are taken (see --max-sequences)"));
  }
  states_.push_back(&state);
  state.fixed().slot = pool_.Take();
  return absl::OkStatus();
}

void FixedStore::Leave(PagedState& state) {
  if (std::erase(states_, &state) > 0) pool_.Release(state.fixed().slot);
}

void FixedStore::Restore(PagedState& state, const std::shared_ptr<SlotPool::Saved>& saved) {
  FixedState& fixed = state.fixed();
  Copy(saved->slot(), fixed.slot);
  saved->Touch();
  fixed.saved = saved;
  fixed.position = fixed.saved_position = state.length();
}

void FixedStore::CatchUp(Replay replay) {
  // A slot that has a boundary to cross takes two rounds, and is saved between them.
  for (std::vector<RowRange> ranges;; ranges.clear()) {
    journal_rows_.clear();
    for (PagedState* state : states_) {
      FixedState& fixed = state->fixed();
      if (fixed.position == state->length() || state->tentative_rows() > 0) continue;
      SaveIfAtBoundary(fixed, state->length(), /*waypoint=*/false);
      const int boundary = Boundary(state->length());
      const int rows = (fixed.position < boundary ? boundary : state->length()) - fixed.position;
      ranges.push_back({static_cast<int>(journal_rows_.size()), rows, fixed.position,
                        state->pages(), fixed.slot});
      for (int row = 0; row < rows; ++row) journal_rows_.push_back(fixed.first_record++);
      fixed.position += rows;
    }
    if (ranges.empty()) return;
    replay(ranges, NewJournal(0));
  }
}

absl::StatusOr<Journal> FixedStore::BeginPass(std::span<const Extension> extensions,
                                              std::span<RowRange> ranges) {
  const Gap gap = LargestGap();
  int spare = gap.records;
  for (const Extension& extension : extensions) spare -= extension.tentative_rows;
  if (spare < 0) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the step has ", gap.records - spare, " tentative rows; there is room for ",
                     gap.records, " beside those that await Commit"));
  }
  journal_rows_.clear();
  for (size_t i = 0; i < ranges.size(); ++i) {
    const auto [state, rows, tentative_rows, waypoint] = extensions[i];
    FixedState& fixed = state->fixed();
    const int length = state->length() + rows - tentative_rows;
    SaveIfAtBoundary(fixed, length, waypoint);
    // Without room in the journal, this boundary goes unsaved.
    int past_boundary = fixed.position < Boundary(length) ? length - Boundary(length) : 0;
    if (past_boundary > spare) past_boundary = 0;
    spare -= past_boundary;

    RowRange& range = ranges[i];
    range.slot = fixed.slot;
    range.held_rows = past_boundary + tentative_rows;
    fixed.first_record = gap.first + static_cast<int>(journal_rows_.size());
    for (int row = rows - range.held_rows; row < rows; ++row) {
      journal_rows_.push_back(range.first_row + row);
    }
  }
  return NewJournal(gap.first);
}

void FixedStore::EndPass(std::span<const Extension> extensions, std::span<const RowRange> ranges) {
  for (size_t i = 0; i < ranges.size(); ++i) {
    PagedState& state = *extensions[i].state;
    state.fixed().position += ranges[i].rows - ranges[i].held_rows;
    SaveIfAtBoundary(state.fixed(), state.length(), extensions[i].waypoint);
  }
}

void FixedStore::SaveIfAtBoundary(FixedState& fixed, int length, bool waypoint) {
  if (fixed.position != Boundary(length) || fixed.position <= fixed.saved_position) return;
  if (fixed.saved_is_waypoint) fixed.saved->Demote();
  // Unless the prefix cache shares the old one, that frees the slot for the new one.
  fixed.saved = nullptr;
  fixed.saved = std::make_shared<SlotPool::Saved>(pool_);
  fixed.saved_position = fixed.position;
  fixed.saved_is_waypoint = waypoint;
  Copy(fixed.slot, fixed.saved->slot());
}

void FixedStore::Copy(int32_t from, int32_t to) {
  constexpr int kColumns = MemoryPlan::kSlotAlignment / sizeof(float);
  const auto view = [&](int32_t slot) {
    return Tensor{reinterpret_cast<float*>(slots_->data() + slot * slot_stride_),
                  static_cast<int>(slot_stride_ / MemoryPlan::kSlotAlignment), kColumns};
  };
  backend_.CopyColumns(view(from), 0, view(to), 0, kColumns);
}

FixedStore::Gap FixedStore::LargestGap() const {
  std::map<int, int> taken = {{journal_records_, 0}};  // First record -> records
  for (PagedState* state : states_) {
    const int records = state->length() + state->tentative_rows() - state->fixed().position;
    if (records > 0) taken[state->fixed().first_record] = records;
  }
  Gap largest = {0, 0};
  int next = 0;
  for (const auto [first, records] : taken) {
    if (first - next > largest.records) largest = {next, first - next};
    next = first + records;
  }
  return largest;
}

Journal FixedStore::NewJournal(int first_record) const {
  return {reinterpret_cast<float*>(journal_->data()), journal_records_, journal_rows_,
          first_record};
}

}  // namespace tandem
