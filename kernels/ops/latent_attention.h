#pragma once

// Attention in which all heads share one cached entry for each token, and its sparse selection.

#include <cstddef>
#include <cstdint>

#include "kernels/ops/heads.h"
#include "kernels/paged_cache.h"
#include "kernels/tensor.h"
#include "proto/sampling/host_device.h"

namespace tandem {

// The widest entry that Select and Attend take.
inline constexpr int kMaxEntryWidth = 576;

// One layer's entries, one for every `ratio` tokens. An entry lies in the page of its last token,
// and is `width` consecutive values: float32 or bfloat16, as the backend's precision says.
struct EntryCache {
  KvView pages;
  int width = 0;
  int ratio = 1;  // 0 means that there are no entries.
  // An entry is E4M3 codes instead, and then at scale_offset() their Float8Scale. Only Store and
  // Attend take such a cache, and Attend only without listed entries.
  bool fp8 = false;
  // For Select and Attend: a sequence's first entries, which are neither seen nor numbered.
  int skipped = 0;

  TANDEM_HOST_DEVICE int scale_offset() const { return (width + 7) / 8 * 8; }
  // From one entry to the next, in its elements: bytes, if they are codes.
  TANDEM_HOST_DEVICE int stride() const { return fp8 ? scale_offset() + 8 : width; }
  size_t BytesPerPage(size_t element_bytes) const {
    const int slots = ratio == 0 ? 0 : (kPageTokens + ratio - 1) / ratio;
    return ((fp8 ? 1 : element_bytes) * slots * stride() + 63) / 64 * 64;
  }
  TANDEM_HOST_DEVICE bool EndsAt(int position) const {
    return ratio != 0 && (position + 1) % ratio == 0;
  }
  // A row sees the entries that end at its position or before.
  TANDEM_HOST_DEVICE int Visible(int position) const {
    return ratio == 0 ? 0 : (position + 1) / ratio - skipped;
  }
  template <class Element>
  TANDEM_HOST_DEVICE Element* Find(const int32_t* page_table, int entry) const {
    const int last = (skipped + entry + 1) * ratio - 1;
    return reinterpret_cast<Element*>(pages.data +
                                      page_table[last / kPageTokens] * pages.page_stride) +
           last % kPageTokens / ratio * stride();
  }
};

// For each row, the numbers of min(most, visible) entries in ascending order. The rest is unset.
struct Selection {
  int32_t* entries = nullptr;  // [rows, most]; null selects every visible entry.
  int most = 0;

  static Selection In(Tensor memory) {
    return {reinterpret_cast<int32_t*>(memory.data), memory.columns};
  }
  TANDEM_HOST_DEVICE int32_t* row(int index) const {
    return entries + static_cast<size_t>(index) * most;
  }
  TANDEM_HOST_DEVICE int Count(int visible) const {
    return entries != nullptr && most < visible ? most : visible;
  }
};

// For each row, entries that are found by address and not through pages, such as a sliding window.
struct ListedEntries {
  const void* const* addresses = nullptr;  // [rows, count]; a null address is skipped.
  int count = 0;
};

struct LatentAttendArgs {
  Heads queries;
  Heads query_ends;  // The rest of each query, if `queries` is narrower than an entry.
  float scale = 1;
  EntryCache cache;
  Selection selection;
  ListedEntries listed;  // As wide as the cache's entries, and of their type.
  Tensor sinks;          // [1, heads] or empty. exp(sink) joins the softmax's denominator.
  Heads out;             // An entry's first `out.width` values are its value.

  // A row's keys are its listed entries, which may be null, and then its selected ones.
  template <class Element>
  TANDEM_HOST_DEVICE const Element* Key(int row, const int32_t* page_table, int key) const {
    if (key < listed.count) {
      return static_cast<const Element*>(
          listed.addresses[static_cast<size_t>(row) * listed.count + key]);
    }
    key -= listed.count;
    return cache.Find<Element>(page_table,
                               selection.entries != nullptr ? selection.row(row)[key] : key);
  }
};

// All addresses are in the backend's memory. The operations work on the rows of the pass.
class LatentOps : public HeadOps {
 public:
  // Bytes that the cache needs in each page, a multiple of 64.
  virtual size_t BytesPerPage(const EntryCache& cache) const = 0;
  // Each row that is an entry's last token stores its one head as that entry.
  virtual void Store(Heads entries, const EntryCache& cache) = 0;
  // Gives each row the entry of the position before its own, or zeros if there is none. The cache
  // has an entry for every token, and is not FP8. `out` is [rows, cache.width].
  virtual void LoadPrevious(const EntryCache& cache, Tensor out) = 0;

  // Gives each visible key the score sum over h of weights[h] * max(0, queries[h] . key), and
  // selects the largest. Of equal scores the earlier key wins. `weights` is one head, with a value
  // for each head of `queries`.
  virtual void Select(Heads queries, Heads weights, const EntryCache& keys, Selection out) = 0;
  // One softmax over the listed and the selected entries, of which there must be at least one. No
  // other entry is read.
  virtual void Attend(const LatentAttendArgs& args) = 0;
};

}  // namespace tandem
