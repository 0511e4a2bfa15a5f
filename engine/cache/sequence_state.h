#pragma once

#include <memory>

#include "engine/cache/fixed_states.h"
#include "engine/cache/page_table.h"
#include "engine/step.h"

namespace tandem {

// What an engine remembers of one sequence. Destroying it frees that; it must not outlive the
// engine.
class SequenceState {
 public:
  SequenceState(const SequenceState&) = delete;
  SequenceState& operator=(const SequenceState&) = delete;
  ~SequenceState() {
    if (fixed_states_ != nullptr) fixed_states_->Leave(*this);
  }

  // Committed positions.
  int length() const { return length_; }
  AdapterId adapter() const { return adapter_; }

 private:
  friend class CacheManager;
  friend class FixedStates;

  SequenceState(PagePool& pool, const CacheGroups& groups, int block_tokens, AdapterId adapter)
      : adapter_(adapter), pages_(pool, groups, block_tokens) {}

  const AdapterId adapter_;
  int length_ = 0;
  int tentative_rows_ = 0;  // They follow the committed ones, and await Commit.
  PageTable pages_;
  FixedStates* fixed_states_ = nullptr;  // Null unless it has a slot.
  FixedState fixed_;
};

// A share of one full block of a sequence's state, which keeps that memory alive for later
// sequences with the same tokens. It must not outlive the engine.
class StateBlock {
 public:
  // Whether a sequence holds it too, so that destroying this share would free nothing.
  bool in_use() const {
    return full_->has_other_holders() || (window_ != nullptr && window_->has_other_holders());
  }

 private:
  friend class CacheManager;

  bool has_window() const { return window_ != nullptr && !window_->blocks().empty(); }
  bool has_fixed_state() const { return saved_ != nullptr && saved_->held(); }

  std::unique_ptr<SharedBlocks> full_;
  // The next two are needed only to resume near this block. They may be missing or taken back.
  std::shared_ptr<SharedBlocks> window_;
  std::shared_ptr<SlotPool::Saved> saved_;  // The fixed state at the block's end.
};

}  // namespace tandem
