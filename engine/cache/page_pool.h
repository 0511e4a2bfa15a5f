#pragma once

#include <cstdint>
#include <numeric>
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
  std::vector<int> holders_;
  std::vector<int32_t> free_;
};

}  // namespace tandem
