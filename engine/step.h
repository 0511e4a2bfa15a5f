#pragma once

// A forward pass as a device runs it: in pages, slots and positions. The CacheManager makes it, and
// the Runner of every rank is given the same one. It points to nothing, so it can be copied or
// sent.

#include <cstdint>
#include <vector>

#include "kernels/token_map.h"

namespace tandem {

// Names an adapter that an engine has loaded. None is used twice.
using AdapterId = int32_t;
inline constexpr AdapterId kNoAdapter = 0;

// Consecutive rows that are consecutive positions of one sequence. See RowRange.
struct StepRange {
  bool operator==(const StepRange&) const = default;

  int rows = 0;
  int first_position = 0;
  // The page table of each cache group, one after another and all of one length. A page that lies
  // behind a sliding window is kNoPage.
  std::vector<int32_t> pages;
  int32_t slot = 0;
  int held_rows = 0;
  AdapterId adapter = kNoAdapter;
};

inline constexpr int32_t kNoPage = -1;

// The rows of one trip through the layers.
struct StepRows {
  bool operator==(const StepRows&) const = default;

  std::vector<StepRange> ranges;
  // As Journal::rows and Journal::first_record.
  std::vector<int> journal_rows;
  int first_record = 0;
};

// Saves or restores a sequence's fixed state.
struct SlotCopy {
  bool operator==(const SlotCopy&) const = default;

  int32_t from = 0;
  int32_t to = 0;
};

// Advances slots over rows that an earlier step held back.
struct StepReplay {
  bool operator==(const StepReplay&) const = default;

  std::vector<SlotCopy> copies;  // Made first.
  StepRows rows;
};

// The parts are done in the order in which they stand. The first two are empty for a model without
// fixed state.
struct Step {
  bool operator==(const Step&) const = default;

  std::vector<StepReplay> replays;
  std::vector<SlotCopy> copies;
  StepRows rows;
  std::vector<TokenId> tokens;  // As RowGroup::tokens.
  std::vector<int> logit_rows;
  bool drafts = false;  // Each range is a block for the drafter, and the model itself does not run.
  bool shows_experts = false;  // As StackedStep::shows_experts.
};

}  // namespace tandem
