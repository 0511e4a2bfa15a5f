#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/cache/sequence_state.h"
#include "engine/memory_plan.h"
#include "engine/stacked_step.h"
#include "engine/step.h"

namespace tandem {

// The one owner of the cache: it says which pages and which slot each sequence has. It runs on the
// host and touches no device. Of a group's ranks, only the leader's is used. One thread at a time.
class CacheManager {
 public:
  CacheManager(const MemoryPlan& plan, CacheGroups groups);
  CacheManager(const CacheManager&) = delete;
  CacheManager& operator=(const CacheManager&) = delete;

  const EngineInfo& info() const { return info_; }
  // The memory that nothing holds, and that StateBlocks hold, in the unit of info().cache_tokens.
  int free_tokens() const;
  int shared_tokens() const;
  // Whether no sequence and no StateBlock holds any.
  bool unused() const { return pool_.unused(); }

  // Fails with kResourceExhausted while info().max_sequences states are alive. The sequence keeps
  // its adapter for life, and its blocks must be shared only with sequences of the same one.
  absl::StatusOr<std::unique_ptr<SequenceState>> NewState(AdapterId adapter = kNoAdapter);
  // Sets memory aside for the sequence to reach `length` positions: all of it, or none. Windowed
  // layers get only what the next pass could need, since each pass also gives some back.
  [[nodiscard]] bool Reserve(SequenceState& state, int length);

  // Places the rows and advances their sequences, so the result must be run. It reserves what is
  // not reserved yet. An invalid step advances no sequence. Its tokens may be the winners of so
  // many `draws`.
  absl::StatusOr<Step> PlanForward(const StackedStep& step, int draws);
  // Likewise for a drafter's blocks, which advance no sequence. Their rows use the pages beyond
  // their sequence's length, which the next pass writes over.
  absl::StatusOr<Step> PlanDraft(const StackedStep& blocks);
  // Keeps the first `rows` tentative rows of the sequence's last pass. Nothing older is ever
  // undone.
  absl::Status Commit(SequenceState& state, int rows) const;

  // Shares block `index`, which must be wholly committed.
  std::unique_ptr<StateBlock> Share(SequenceState& state, int index) const;
  // For a share of the same tokens as the state's block `index`: adds what it lacks for resuming
  // and the state has.
  void Complete(StateBlock& block, SequenceState& state, int index) const;
  // Of a sequence's first blocks, the most that a new sequence can go on from. That needs the
  // window before their end, and the fixed state at it.
  int CountResumable(std::span<const StateBlock* const> blocks) const;
  // Starts a new state from a sequence's first blocks, all of which must count as resumable.
  absl::Status Restore(SequenceState& state, std::span<const StateBlock* const> blocks);

 private:
  // Checks the step, reserves its pages, and fills in all of the result but its fixed state.
  absl::StatusOr<Step> Place(const StackedStep& step, int draws,
                             std::vector<Extension>& extensions);
  absl::Status CheckRows(const Step& step, int draws) const;
  // The first block whose windowed layers a sequence needs, to resume after so many blocks.
  int FirstWindowBlock(int blocks) const;

  const EngineInfo info_;
  const CacheGroups groups_;
  PagePool pool_;
  std::optional<FixedStates> fixed_;  // Unset for a model without fixed state.
};

}  // namespace tandem
