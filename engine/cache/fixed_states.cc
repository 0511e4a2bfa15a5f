#include "engine/cache/fixed_states.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "engine/cache/sequence_state.h"

namespace tandem {

FixedStates::FixedStates(const MemoryPlan& plan)
    : block_tokens_(plan.info.block_tokens),
      max_sequences_(plan.info.max_sequences),
      journal_records_(plan.info.max_tentative_rows),
      pool_(plan.slots()) {}

absl::Status FixedStates::Join(SequenceState& state) {
  if (states_.size() == max_sequences_) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "all ", max_sequences_, " slots of fixed state are taken (see --max-sequences)"));
  }
  states_.push_back(&state);
  state.fixed_states_ = this;
  state.fixed_.slot = pool_.Take();
  return absl::OkStatus();
}

void FixedStates::Leave(SequenceState& state) {
  const int32_t slot = state.fixed_.slot;
  std::erase(states_, &state);
  pool_.Release(slot);
  // A sequence that waits for memory is restored and dropped again at every try. Those copies must
  // not pile up.
  const auto last_use = std::find_if(copies_.rbegin(), copies_.rend(), [&](const SlotCopy& copy) {
    return copy.from == slot || copy.to == slot;
  });
  if (last_use != copies_.rend() && last_use->to == slot) copies_.erase(last_use.base() - 1);
}

void FixedStates::Restore(SequenceState& state, const std::shared_ptr<SlotPool::Saved>& saved) {
  FixedState& fixed = state.fixed_;
  copies_.push_back({saved->slot(), fixed.slot});
  saved->Touch();
  fixed.saved = saved;
  fixed.position = fixed.saved_position = state.length();
}

// A slot that has a boundary to cross takes two replays, and is saved between them.
void FixedStates::CatchUp() {
  for (;;) {
    StepRows replayed;
    for (SequenceState* state : states_) {
      FixedState& fixed = state->fixed_;
      if (fixed.position == state->length() || state->tentative_rows_ > 0) continue;
      SaveIfAtBoundary(fixed, state->length(), /*mid_prompt=*/false);
      const int boundary = ResumePoint(state->length(), block_tokens_);
      const int end = fixed.position < boundary ? boundary : state->length();
      replayed.ranges.push_back(
          {end - fixed.position, fixed.position, state->pages_.Pages(end), fixed.slot});
      for (; fixed.position < end; ++fixed.position) {
        replayed.journal_rows.push_back(fixed.first_record++);
      }
    }
    if (replayed.ranges.empty()) return;
    replays_.push_back({std::exchange(copies_, {}), std::move(replayed)});
  }
}

absl::Status FixedStates::HoldRows(std::span<const Extension> extensions, StepRows& rows) {
  const Gap gap = LargestGap();
  int spare = gap.records;
  for (const Extension& extension : extensions) spare -= extension.tentative_rows;
  if (spare < 0) {
    return absl::ResourceExhaustedError(
        absl::StrCat("the step has ", gap.records - spare, " tentative rows; there is room for ",
                     gap.records, " beside those that await Commit"));
  }
  rows.first_record = gap.first;
  int end_row = 0;
  for (size_t i = 0; i < extensions.size(); ++i) {
    const Extension& extension = extensions[i];
    FixedState& fixed = extension.state->fixed_;
    const int length = extension.state->length() + extension.rows - extension.tentative_rows;
    SaveIfAtBoundary(fixed, length, extension.mid_prompt);
    const int boundary = ResumePoint(length, block_tokens_);
    int past_boundary = fixed.position < boundary ? length - boundary : 0;
    if (past_boundary > spare) past_boundary = 0;  // This boundary goes unsaved.
    spare -= past_boundary;

    const int held_rows = past_boundary + extension.tentative_rows;
    rows.ranges[i].held_rows = held_rows;
    fixed.first_record = gap.first + static_cast<int>(rows.journal_rows.size());
    end_row += extension.rows;
    for (int row = end_row - held_rows; row < end_row; ++row) rows.journal_rows.push_back(row);
  }
  return absl::OkStatus();
}

void FixedStates::MoveWorkTo(Step& step) {
  step.replays = std::exchange(replays_, {});
  step.copies = std::exchange(copies_, {});
}

void FixedStates::Advance(std::span<const Extension> extensions, const StepRows& rows) {
  for (size_t i = 0; i < extensions.size(); ++i) {
    SequenceState& state = *extensions[i].state;
    state.fixed_.position += rows.ranges[i].rows - rows.ranges[i].held_rows;
    SaveIfAtBoundary(state.fixed_, state.length(), extensions[i].mid_prompt);
  }
}

void FixedStates::SaveIfAtBoundary(FixedState& fixed, int length, bool mid_prompt) {
  if (fixed.position != ResumePoint(length, block_tokens_)) return;
  if (fixed.position <= fixed.saved_position) return;
  if (fixed.saved_mid_prompt) fixed.saved->Demote();
  // Unless the prefix cache shares the old one, that frees its slot for the new one.
  fixed.saved = nullptr;
  fixed.saved = std::make_shared<SlotPool::Saved>(pool_);
  fixed.saved_position = fixed.position;
  fixed.saved_mid_prompt = mid_prompt;
  copies_.push_back({fixed.slot, fixed.saved->slot()});
}

FixedStates::Gap FixedStates::LargestGap() const {
  std::map<int, int> taken = {{journal_records_, 0}};  // First record -> records
  for (const SequenceState* state : states_) {
    const int records = state->length() + state->tentative_rows_ - state->fixed_.position;
    if (records > 0) taken[state->fixed_.first_record] = records;
  }
  Gap largest = {0, 0};
  int next = 0;
  for (const auto [first, records] : taken) {
    if (first - next > largest.records) largest = {next, first - next};
    next = first + records;
  }
  return largest;
}

}  // namespace tandem
