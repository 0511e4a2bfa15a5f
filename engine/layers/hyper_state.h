#pragma once

// Where the layers of DeepSeek V4 keep what they remember of a sequence.

#include <cstddef>

#include "engine/cache/state_layout.h"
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
    KvView pages = pass.Pages(page_part);
    pages.data -= pages_back * pages.page_stride;
    return {pages, width, ratio};
  }

  int width = 0;
  int ratio = 0;
  int page_part = 0;
  int pages_back = 0;  // An entry lies this far before its last token's page, in the same block.
};

// Finds places for rings and entries in a StateLayout.
class HyperLayout {
 public:
  HyperLayout(Backend& backend, StateLayout& layout) : backend_(backend), layout_(layout) {}

  SlidingRows AddRing(const Ring& ring);
  PagedEntries AddEntries(int width, int ratio);

 private:
  Backend& backend_;
  StateLayout& layout_;
  PagedEntries last_rare_;  // The last that were added with one entry to a block of pages.
  int last_rare_stage_ = 0;
};

}  // namespace tandem
