#include "engine/cache/page_table.h"

#include <algorithm>
#include <ranges>

#include "engine/step.h"
#include "kernels/paged_cache.h"

namespace tandem {

// From the last block back, so that the next sequence takes them in the same order.
PageTable::~PageTable() {
  for (const WindowBlocks& entry : window_ | std::views::reverse) {
    for (const int32_t block : entry.blocks) pool_.Release(block);
  }
  for (const int32_t block : full_ | std::views::reverse) pool_.Release(block);
}

bool PageTable::Reserve(int length, int window_length) {
  const int more_full = std::max(0, BlocksFor(length) - full_count_);
  const int more_window =
      groups_.windowed > 0 ? std::max(0, BlocksFor(window_length) - window_end()) : 0;
  if (more_full * groups_.full + more_window * groups_.windowed > pool_.free_blocks()) return false;
  for (int i = 0; i < more_full * groups_.full; ++i) full_.push_back(pool_.Take());
  full_count_ += more_full;
  for (int i = 0; i < more_window; ++i) {
    std::vector<int32_t>& blocks = window_.emplace_back().blocks;
    for (int group = 0; group < groups_.windowed; ++group) blocks.push_back(pool_.Take());
  }
  return true;
}

std::vector<int32_t> PageTable::Pages(int length) const {
  const int count = BlocksFor(length);
  const int block_pages = block_tokens_ / kPageTokens;
  std::vector<int32_t> pages(static_cast<size_t>(groups_.count()) * count * block_pages, kNoPage);
  const auto write = [&](size_t group, int index, int32_t block) {
    int32_t* first = &pages[(group * count + index) * block_pages];
    for (int page = 0; page < block_pages; ++page) first[page] = block * block_pages + page;
  };
  for (int group = 0; group < groups_.full; ++group) {
    for (int index = 0; index < count; ++index) {
      write(group, index, full_[index * groups_.full + group]);
    }
  }
  for (int group = 0; group < groups_.windowed; ++group) {
    for (int index = window_start_; index < count; ++index) {
      write(groups_.full + group, index, window_[index - window_start_].blocks[group]);
    }
  }
  return pages;
}

void PageTable::Slide(int length) {
  if (groups_.windowed == 0) return;
  const int first_needed =
      groups_.FirstInWindow(ResumePoint(length, block_tokens_)) / block_tokens_;
  for (; window_start_ < first_needed; ++window_start_) {
    const WindowBlocks& oldest = window_.front();
    const std::shared_ptr<SharedBlocks> share = oldest.share.lock();
    if (share != nullptr && window_start_ >= kept_count_) share->GiveBack();
    for (const int32_t block : oldest.blocks) pool_.Release(block);
    window_.pop_front();
  }
}

std::unique_ptr<SharedBlocks> PageTable::ShareFull(int index) const {
  const auto first = full_.begin() + index * groups_.full;
  return std::make_unique<SharedBlocks>(pool_, std::vector(first, first + groups_.full));
}

std::shared_ptr<SharedBlocks> PageTable::ShareWindow(int index) {
  if (groups_.windowed == 0 || index < window_start_) return nullptr;
  WindowBlocks& entry = window_[index - window_start_];
  std::shared_ptr<SharedBlocks> share = entry.share.lock();
  if (share == nullptr) entry.share = share = std::make_shared<SharedBlocks>(pool_, entry.blocks);
  return share;
}

void PageTable::Append(const SharedBlocks& full, const SharedBlocks* window) {
  for (const int32_t block : full.blocks()) pool_.Hold(block);
  full_.insert(full_.end(), full.blocks().begin(), full.blocks().end());
  ++full_count_;
  if (window == nullptr) {
    ++window_start_;
    return;
  }
  for (const int32_t block : window->blocks()) pool_.Hold(block);
  window_.push_back({window->blocks()});
}

}  // namespace tandem
