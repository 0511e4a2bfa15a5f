#pragma once

// Fixed state is what cannot be truncated as pages can: a delta rule's matrix, a compressor's ring.
// Each sequence has one slot of it.
//
// A slot cannot run backwards. So a pass holds back the rows that may have to be undone, and those
// past a block boundary that is to be saved, and the layers record them in a journal. The rows that
// are kept are replayed from there before the next pass. With blocks of 16, a chunk of 20 rows and
// a draft of 3, of which 2 are right:
//
//   position   0 ... 15 | 16 ... 19 | 20 21 22
//   the pass   advances | records   | records
//   next step  saves    | replays   | replays 20 and 21

#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "engine/cache/slot_pool.h"
#include "engine/memory_plan.h"
#include "engine/step.h"

namespace tandem {

class SequenceState;

// One sequence's slot.
struct FixedState {
  int32_t slot = 0;
  int position = 0;      // Where the slot stands.
  int first_record = 0;  // In the journal, of the row at `position`. The later rows follow it.
  std::shared_ptr<SlotPool::Saved> saved;  // The last boundary saved, which may have been lost.
  int saved_position = 0;
  bool saved_mid_prompt = false;
};

// One sequence's rows in a pass.
struct Extension {
  SequenceState* state;
  int rows;
  int tentative_rows;
  bool mid_prompt;
};

// The slots and the journal of all sequences. What the device must do to them is kept, in order,
// for the next step.
class FixedStates {
 public:
  explicit FixedStates(const MemoryPlan& plan);

  // Gives a slot to a new state, which calls Leave as it is destroyed.
  absl::Status Join(SequenceState& state);
  void Leave(SequenceState& state);
  // Starts a state, at its length, from a boundary saved there.
  void Restore(SequenceState& state, const std::shared_ptr<SlotPool::Saved>& saved);

  // Brings every slot up to its sequence's length, unless that awaits Commit.
  void CatchUp();
  // Chooses the rows that a pass holds back, and their records. `rows` has a range for each
  // extension.
  absl::Status HoldRows(std::span<const Extension> extensions, StepRows& rows);
  // Hands over the replays and copies so far.
  void MoveWorkTo(Step& step);
  // For a pass that has been planned, once its sequences have advanced.
  void Advance(std::span<const Extension> extensions, const StepRows& rows);

 private:
  // Free records of the journal.
  struct Gap {
    int first;
    int records;
  };

  // Saves the slot if it stands where a sequence of `length` positions would be resumed.
  void SaveIfAtBoundary(FixedState& fixed, int length, bool mid_prompt);
  Gap LargestGap() const;

  const int block_tokens_;
  const int max_sequences_;
  const int journal_records_;
  SlotPool pool_;
  std::vector<SequenceState*> states_;  // Oldest first.
  std::vector<StepReplay> replays_;
  std::vector<SlotCopy> copies_;  // They follow the replays.
};

}  // namespace tandem
