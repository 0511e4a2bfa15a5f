#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "engine/model_sizes.h"

namespace tandem {

// Gives each layer, as it loads, its places in what is remembered of a sequence.
class StateLayout {
 public:
  // Returns the number that Pass::Pages takes.
  int AddPagePart(const PagePart& part) {
    page_parts_.push_back(part);
    return static_cast<int>(page_parts_.size()) - 1;
  }
  // Returns where the bytes start in each slot.
  size_t AddSlotPart(size_t bytes) { return std::exchange(slot_bytes_, slot_bytes_ + bytes); }
  // Returns where the columns start in each record of the journal.
  int AddRecordPart(int columns) {
    return std::exchange(record_columns_, record_columns_ + columns);
  }

  int block_tokens() const { return block_tokens_; }
  // `tokens` must be a multiple of block_tokens().
  void EnlargeBlocks(int tokens) { block_tokens_ = tokens; }

  // Once all layers have loaded.
  void WriteSizes(ModelSizes& sizes) const {
    sizes.cache = CacheGroups::Arrange(page_parts_);
    sizes.block_tokens = block_tokens_;
    sizes.slot_bytes = slot_bytes_;
    sizes.record_columns = record_columns_;
  }

 private:
  std::vector<PagePart> page_parts_;
  int block_tokens_ = kPageTokens;
  size_t slot_bytes_ = 0;
  int record_columns_ = 0;
};

}  // namespace tandem
