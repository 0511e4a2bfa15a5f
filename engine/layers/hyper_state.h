#pragma once

// Where the layers of DeepSeek V4 keep what they remember of a sequence.

#include <cstddef>

#include "engine/layers/pass.h"
#include "kernels/ops/hyper_connections.h"
#include "kernels/ops/latent_attention.h"

namespace tandem {

// A ring in each sequence's slot.
struct SlidingRows {
  Ring In(const Pass& pass) const {
    Ring placed = ring;
    placed.slots = pass.slots.At(slot_offset);
    return placed;
  }

  // Comes after everything that reads the ring in this pass.
  void Keep(const Pass& pass, Tensor rows) const {
    pass.backend.hyper().Remember(rows, In(pass));
    pass.Record(rows, record_column);
  }

  void Replay(Pass pass) const {
    pass.backend.hyper().Remember(pass.Recall(record_column, ring.width), In(pass));
  }

  Ring ring;
  size_t slot_offset = 0;
  int record_column = 0;
};

// Compressed entries in each sequence's pages.
struct PagedEntries {
  EntryCache In(const Pass& pass) const {
    const size_t stride = pass.cache.page_stride;
    return {{pass.cache.data + page_offset - pages_back * stride, stride}, width, ratio};
  }

  int width = 0;
  int ratio = 0;
  size_t page_offset = 0;
  int pages_back = 0;  // An entry lies this far before its last token's page, in the same block.
};

// Deals out places to the layers as they load, and adds up their sizes.
class StateLayout {
 public:
  // The sizes are those of the rings that come before these.
  explicit StateLayout(Backend& backend, size_t slot_bytes = 0, int record_columns = 0)
      : backend_(backend), slot_bytes_(slot_bytes), record_columns_(record_columns) {}

  SlidingRows AddRing(const Ring& ring);
  PagedEntries AddEntries(int width, int ratio);

  size_t page_bytes() const { return page_bytes_; }
  int block_tokens() const { return block_tokens_; }
  size_t slot_bytes() const { return slot_bytes_; }
  int record_columns() const { return record_columns_; }

 private:
  Backend& backend_;
  size_t page_bytes_ = 0;
  int block_tokens_ = kPageTokens;
  size_t slot_bytes_;
  int record_columns_;
  PagedEntries last_rare_;  // The last that were added with one entry to a block of pages.
};

}  // namespace tandem
