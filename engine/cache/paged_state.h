#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "engine/cache/fixed_store.h"
#include "engine/cache/page_pool.h"
#include "engine/engine.h"

namespace tandem {

// A full block of pages. Only full blocks are shared, so none is ever copied or written twice.
class PageBlock : public StateBlock {
 public:
  // With `fixed_state`, a sequence can go on from the block's end only if that is `saved`.
  PageBlock(PagePool& pool, int32_t block, bool fixed_state, std::shared_ptr<SlotPool::Saved> saved)
      : pool_(pool), block_(block), fixed_state_(fixed_state), saved_(std::move(saved)) {
    pool.Hold(block);
  }
  PageBlock(const PageBlock&) = delete;
  PageBlock& operator=(const PageBlock&) = delete;
  ~PageBlock() override { pool_.Release(block_); }

  bool resumable() const override { return !fixed_state_ || (saved_ != nullptr && saved_->held()); }
  bool in_use() const override { return pool_.holders(block_) > 1; }
  int32_t block() const { return block_; }
  const std::shared_ptr<SlotPool::Saved>& saved() const { return saved_; }

 private:
  PagePool& pool_;
  int32_t block_;
  bool fixed_state_;
  std::shared_ptr<SlotPool::Saved> saved_;
};

// Pages, which grow with their sequence a block at a time, and perhaps a slot of fixed state. In
// the pages, rows that are not kept are simply written over.
class PagedState : public SequenceState {
 public:
  // `store` is null for a model without fixed state.
  PagedState(PagePool& pool, int block_tokens, FixedStore* store)
      : pool_(pool), block_tokens_(block_tokens), store_(store) {}
  PagedState(const PagedState&) = delete;
  PagedState& operator=(const PagedState&) = delete;
  ~PagedState() override {
    for (int index = blocks() - 1; index >= 0; --index) pool_.Release(Block(index));
    if (store_ != nullptr) store_->Leave(*this);
  }

  int length() const override { return length_; }
  int resumable_length() const override {
    if (store_ == nullptr) return length_ / block_tokens_ * block_tokens_;
    return fixed_.saved != nullptr && fixed_.saved->held() ? fixed_.saved_position : 0;
  }
  int tentative_rows() const { return tentative_rows_; }
  std::span<const int32_t> pages() const { return pages_; }
  FixedState& fixed() { return fixed_; }

  bool Reserve(int length) {
    const int needed = (length + block_tokens_ - 1) / block_tokens_ - blocks();
    if (needed > pool_.free_blocks()) return false;
    for (int i = 0; i < needed; ++i) AddPages(pool_.Take());
    return true;
  }

  void Advance(int committed_rows, int tentative_rows) {
    length_ += committed_rows;
    tentative_rows_ = tentative_rows;
  }

  std::unique_ptr<PageBlock> Share(int index) const {
    const bool is_saved = (index + 1) * block_tokens_ == fixed_.saved_position;
    return std::make_unique<PageBlock>(pool_, Block(index), store_ != nullptr,
                                       is_saved ? fixed_.saved : nullptr);
  }

  // The state must hold whole blocks only.
  void Append(const PageBlock& block) {
    pool_.Hold(block.block());
    AddPages(block.block());
    length_ += block_tokens_;
  }

 private:
  int block_pages() const { return block_tokens_ / kPageTokens; }
  int blocks() const { return static_cast<int>(pages_.size()) / block_pages(); }
  int32_t Block(int index) const { return pages_[index * block_pages()] / block_pages(); }

  void AddPages(int32_t block) {
    for (int page = 0; page < block_pages(); ++page) pages_.push_back(block * block_pages() + page);
  }

  PagePool& pool_;
  const int block_tokens_;
  FixedStore* const store_;
  std::vector<int32_t> pages_;
  FixedState fixed_;
  int length_ = 0;
  int tentative_rows_ = 0;
};

}  // namespace tandem
