#pragma once

#include <memory>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "engine/cache/slot_pool.h"
#include "engine/layers/pass.h"
#include "engine/memory_plan.h"

namespace tandem {

class PagedState;

// The part of a sequence's state that cannot be truncated.
struct FixedState {
  int32_t slot = 0;
  int position = 0;  // Where the slot stands.
  // The journal's records of the rows from `position` on. Those before the sequence's length are
  // replayed before its next pass.
  int first_record = 0;
  std::shared_ptr<SlotPool::Saved> saved;  // The last boundary saved, which may have been lost.
  int saved_position = 0;
  bool saved_is_waypoint = false;
};

// One sequence's rows in a pass.
struct Extension {
  PagedState* state;
  int rows;
  int tentative_rows;
  bool waypoint;
};

// The fixed state of all sequences.
//
// A slot cannot run backwards, so a pass holds back the rows that may have to be undone or that lie
// past a boundary to be saved, and layers record them in a journal. Those that are kept are
// replayed later, for all sequences at once.
class FixedStore {
 public:
  // Runs Model::Replay.
  using Replay = absl::FunctionRef<void(std::span<const RowRange>, const Journal&)>;

  static absl::StatusOr<std::unique_ptr<FixedStore>> Create(Backend& backend,
                                                            const MemoryPlan& plan,
                                                            int record_columns);

  SlotView slots() const { return {slots_->data(), slot_stride_}; }

  // Gives a slot to a new state, which must call Leave before it is destroyed.
  absl::Status Join(PagedState& state);
  void Leave(PagedState& state);
  // Starts a state, at its length, from a boundary saved there.
  void Restore(PagedState& state, const std::shared_ptr<SlotPool::Saved>& saved);

  // Brings every slot up to its sequence's length, unless that awaits Commit.
  void CatchUp(Replay replay);
  // Sets the slots and held rows of a pass's ranges. The result is valid until the next call.
  absl::StatusOr<Journal> BeginPass(std::span<const Extension> extensions,
                                    std::span<RowRange> ranges);
  // For a pass that has run, once its sequences have advanced.
  void EndPass(std::span<const Extension> extensions, std::span<const RowRange> ranges);

 private:
  struct Gap {
    int first;
    int records;
  };

  FixedStore(Backend& backend, const MemoryPlan& plan);

  // The last boundary before the last of `length` positions: a request for the same tokens must
  // compute that position again.
  int Boundary(int length) const { return (length - 1) / block_tokens_ * block_tokens_; }
  void SaveIfAtBoundary(FixedState& fixed, int length, bool waypoint);
  void Copy(int32_t from, int32_t to);
  Gap LargestGap() const;
  Journal NewJournal(int first_record) const;

  Backend& backend_;
  const int block_tokens_;
  const int max_sequences_;
  const int journal_records_;
  const size_t slot_stride_;
  std::unique_ptr<Buffer> slots_;    // [slots, slot_stride]
  std::unique_ptr<Buffer> journal_;  // For each layer, [journal_records, its columns]
  SlotPool pool_;
  std::vector<PagedState*> states_;  // Oldest first.
  std::vector<int> journal_rows_;
};

}  // namespace tandem
