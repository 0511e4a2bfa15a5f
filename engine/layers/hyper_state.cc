#include "engine/layers/hyper_state.h"

namespace tandem {

SlidingRows StateLayout::AddRing(const Ring& ring) {
  const SlidingRows rows = {ring, slot_bytes_, record_columns_};
  slot_bytes_ += backend_.hyper().BytesPerSlot(ring);
  record_columns_ += ring.width;
  return rows;
}

// With one entry to 128 tokens, a layer would fill its place in only the last of eight pages. So
// those pages become a block, and eight layers share the place, each in a page of its own.
PagedEntries StateLayout::AddEntries(int width, int ratio) {
  if (ratio == last_rare_.ratio && width == last_rare_.width &&
      last_rare_.pages_back + 1 < ratio / kPageTokens) {
    ++last_rare_.pages_back;
    return last_rare_;
  }
  const PagedEntries entries = {width, ratio, page_bytes_};
  page_bytes_ += backend_.latent().BytesPerPage({.width = width, .ratio = ratio});
  if (ratio % block_tokens_ == 0) {
    block_tokens_ = ratio;
    last_rare_ = entries;
  }
  return entries;
}

}  // namespace tandem
