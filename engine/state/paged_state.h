#pragma once

#include <span>
#include <vector>

#include "engine/engine.h"
#include "engine/state/page_pool.h"

namespace tandem {

// A full page. Only full pages are shared, so none is ever copied or written twice.
class PageBlock : public StateBlock {
 public:
  PageBlock(PagePool& pool, int32_t page) : pool_(pool), page_(page) { pool.Hold(page); }
  PageBlock(const PageBlock&) = delete;
  PageBlock& operator=(const PageBlock&) = delete;
  ~PageBlock() override { pool_.Release(page_); }

  bool resumable() const override { return true; }
  bool in_use() const override { return pool_.holders(page_) > 1; }
  int32_t page() const { return page_; }

 private:
  PagePool& pool_;
  int32_t page_;
};

// State that grows with its sequence, a page at a time. Rows that are not kept are simply written
// over.
class PagedState : public SequenceState {
 public:
  explicit PagedState(PagePool& pool) : pool_(pool) {}
  PagedState(const PagedState&) = delete;
  PagedState& operator=(const PagedState&) = delete;
  ~PagedState() override {
    for (auto page = pages_.rbegin(); page != pages_.rend(); ++page) pool_.Release(*page);
  }

  int length() const override { return length_; }
  int tentative_rows() const { return tentative_rows_; }
  std::span<const int32_t> pages() const { return pages_; }

  bool Reserve(int length) {
    const int needed = (length + kPageTokens - 1) / kPageTokens - static_cast<int>(pages_.size());
    if (needed > pool_.free_pages()) return false;
    for (int i = 0; i < needed; ++i) pages_.push_back(pool_.Take());
    return true;
  }

  void Advance(int committed_rows, int tentative_rows) {
    length_ += committed_rows;
    tentative_rows_ = tentative_rows;
  }

  // The state must hold whole pages only.
  void Append(const PageBlock& block) {
    pool_.Hold(block.page());
    pages_.push_back(block.page());
    length_ += kPageTokens;
  }

 private:
  PagePool& pool_;
  std::vector<int32_t> pages_;
  int length_ = 0;
  int tentative_rows_ = 0;
};

}  // namespace tandem
