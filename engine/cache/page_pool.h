#pragma once

#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "absl/log/check.h"

namespace tandem {

// Counts the holders of each block of pages. Freed ones are reused first, so that memory which was
// never needed is never touched.
class PagePool {
 public:
  explicit PagePool(int blocks) : holders_(blocks), free_(blocks) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  int free_blocks() const { return static_cast<int>(free_.size()); }
  bool unused() const { return free_.size() == holders_.size(); }
  // Those that StateBlocks hold.
  int shared_blocks() const { return shared_blocks_; }
  int holders(int32_t block) const { return holders_[block]; }

  int32_t Take() {
    CHECK(!free_.empty());
    const int32_t block = free_.back();
    free_.pop_back();
    Hold(block);
    return block;
  }

  void Hold(int32_t block) { ++holders_[block]; }

  void Release(int32_t block) {
    if (--holders_[block] == 0) free_.push_back(block);
  }

 private:
  friend class SharedBlocks;

  std::vector<int> holders_;
  std::vector<int32_t> free_;
  int shared_blocks_ = 0;
};

// A hold, apart from any sequence's, on the blocks that some cache groups have at one position.
class SharedBlocks {
 public:
  SharedBlocks(PagePool& pool, std::vector<int32_t> blocks)
      : pool_(pool), blocks_(std::move(blocks)) {
    for (const int32_t block : blocks_) pool_.Hold(block);
    pool_.shared_blocks_ += static_cast<int>(blocks_.size());
  }
  SharedBlocks(const SharedBlocks&) = delete;
  SharedBlocks& operator=(const SharedBlocks&) = delete;
  ~SharedBlocks() { GiveBack(); }

  // One for each group, or none once they have been given back.
  const std::vector<int32_t>& blocks() const { return blocks_; }
  bool has_other_holders() const { return !blocks_.empty() && pool_.holders(blocks_[0]) > 1; }

  void GiveBack() {
    for (const int32_t block : blocks_) pool_.Release(block);
    pool_.shared_blocks_ -= static_cast<int>(blocks_.size());
    blocks_.clear();
  }

 private:
  PagePool& pool_;
  std::vector<int32_t> blocks_;
};

}  // namespace tandem
