#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "engine/model_sizes.h"

namespace tandem {

// Gives each layer, as it loads, its places in what its pipeline stage remembers of a sequence.
class StateLayout {
 public:
  explicit StateLayout(int stages) : stages_(stages) {}

  // The stage whose layers are loading.
  int stage() const { return stage_; }
  void EnterStage(int stage) { stage_ = stage; }

  // Returns the number that Pass::Pages takes.
  int AddPagePart(PagePart part) {
    part.stage = stage_;
    page_parts_.push_back(part);
    new_page_bytes_ += part.bytes;
    return static_cast<int>(page_parts_.size()) - 1;
  }
  // Of the parts that have been added since the last call.
  size_t TakePageBytes() { return std::exchange(new_page_bytes_, 0); }
  // Returns where the bytes start in each slot.
  size_t AddSlotPart(size_t bytes) { return Append(bytes, stages_[stage_].slot_bytes); }
  // Returns where the columns start in each record of the journal.
  int AddRecordPart(int columns) { return Append(columns, stages_[stage_].record_columns); }

  int block_tokens() const { return block_tokens_; }
  // `tokens` must be a multiple of block_tokens().
  void EnlargeBlocks(int tokens) { block_tokens_ = tokens; }

  // Once all layers have loaded: for each stage, the sizes that concern the cache.
  std::vector<ModelSizes> Sizes() const {
    std::vector<ModelSizes> sizes = stages_;
    std::vector<CacheGroups> groups = CacheGroups::Arrange(page_parts_, sizes.size());
    for (size_t stage = 0; stage < sizes.size(); ++stage) {
      sizes[stage].cache = std::move(groups[stage]);
      sizes[stage].block_tokens = block_tokens_;
    }
    return sizes;
  }

 private:
  template <class Count>
  static Count Append(Count added, Count& total) {
    return std::exchange(total, total + added);
  }

  std::vector<PagePart> page_parts_;
  std::vector<ModelSizes> stages_;
  size_t new_page_bytes_ = 0;
  int stage_ = 0;
  int block_tokens_ = kPageTokens;
};

}  // namespace tandem
