#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "engine/cache/cache_groups.h"
#include "engine/cache/page_pool.h"

namespace tandem {

// The last block boundary before the last of `length` positions. A request for the same tokens must
// compute that position again, so this is where it would resume.
inline int ResumePoint(int length, int block_tokens) {
  return (length - 1) / block_tokens * block_tokens;
}

// One sequence's blocks of pages in every cache group. Only blocks that are full are shared, so
// none is ever copied. Rows that are not kept are simply written over.
class PageTable {
 public:
  // The first two must outlive it.
  PageTable(PagePool& pool, const CacheGroups& groups, int block_tokens)
      : pool_(pool), groups_(groups), block_tokens_(block_tokens) {}
  PageTable(const PageTable&) = delete;
  PageTable& operator=(const PageTable&) = delete;
  ~PageTable();

  bool empty() const { return full_count_ == 0; }

  // Takes what the full groups need to reach `length` positions, and the windowed ones to reach
  // `window_length`: all of it, or none.
  [[nodiscard]] bool Reserve(int length, int window_length);
  // As StepRange::pages, for positions up to `length`, which must be reserved.
  std::vector<int32_t> Pages(int length) const;

  // Gives back the windowed blocks that a sequence of `length` positions no longer needs. It takes
  // the shares of them back too, unless they are kept.
  void Slide(int length);
  // Lets the shares of the window before `length` outlast the sequence's own need of them.
  void KeepWindowShares(int length) { kept_count_ = length / block_tokens_; }

  std::unique_ptr<SharedBlocks> ShareFull(int index) const;
  // Null if block `index` is behind the window, or no group is windowed.
  std::shared_ptr<SharedBlocks> ShareWindow(int index);
  // Adds shared blocks to a table that has only such. `window` is null for those that lie behind
  // the window of the last one.
  void Append(const SharedBlocks& full, const SharedBlocks* window);

 private:
  // The windowed groups' blocks at one position.
  struct WindowBlocks {
    std::vector<int32_t> blocks;
    std::weak_ptr<SharedBlocks> share;
  };

  int BlocksFor(int length) const { return (length + block_tokens_ - 1) / block_tokens_; }
  int window_end() const { return window_start_ + static_cast<int>(window_.size()); }

  PagePool& pool_;
  const CacheGroups& groups_;
  const int block_tokens_;
  int full_count_ = 0;
  std::vector<int32_t> full_;  // [full_count_, groups_.full]
  int window_start_ = 0;       // The index of window_[0].
  std::deque<WindowBlocks> window_;
  int kept_count_ = 0;  // The shares of blocks before this index are not taken back.
};

}  // namespace tandem
