#include "engine/layers/hyper_state.h"

namespace tandem {

SlidingRows HyperLayout::AddRing(const Ring& ring) {
  return {ring, layout_.AddSlotPart(backend_.hyper().BytesPerSlot(ring)),
          layout_.AddRecordPart(ring.width)};
}

// With one entry to 128 tokens, a layer would fill its place in only the last of eight pages. So
// those pages become a block, and eight layers share the place, each in a page of its own.
PagedEntries HyperLayout::AddEntries(int width, int ratio) {
  if (ratio == last_rare_.ratio && width == last_rare_.width &&
      layout_.stage() == last_rare_stage_ && last_rare_.pages_back + 1 < ratio / kPageTokens) {
    ++last_rare_.pages_back;
    return last_rare_;
  }
  const size_t bytes = backend_.latent().BytesPerPage({.width = width, .ratio = ratio});
  const PagedEntries entries = {width, ratio, layout_.AddPagePart({bytes})};
  if (ratio % layout_.block_tokens() == 0) {
    layout_.EnlargeBlocks(ratio);
    last_rare_ = entries;
    last_rare_stage_ = layout_.stage();
  }
  return entries;
}

}  // namespace tandem
