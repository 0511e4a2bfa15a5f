#pragma once

#include <cstdint>
#include <numeric>
#include <vector>

#include "absl/log/check.h"

namespace tandem {

// Counts the holders of each page. Freed pages are reused first, so that memory which was never
// needed is never touched.
class PagePool {
 public:
  explicit PagePool(int pages) : holders_(pages), free_(pages) {
    std::iota(free_.rbegin(), free_.rend(), 0);
  }

  int free_pages() const { return static_cast<int>(free_.size()); }
  int holders(int32_t page) const { return holders_[page]; }

  int32_t Take() {
    CHECK(!free_.empty());
    const int32_t page = free_.back();
    free_.pop_back();
    Hold(page);
    return page;
  }

  void Hold(int32_t page) { ++holders_[page]; }

  void Release(int32_t page) {
    if (--holders_[page] == 0) free_.push_back(page);
  }

 private:
  std::vector<int> holders_;
  std::vector<int32_t> free_;
};

}  // namespace tandem
