#pragma once

// A layer with a sliding window needs only a sequence's last pages, and the others need them all.
// So the layers are dealt into cache groups, each with a page table of its own. The pages of all
// groups are of one size and come from one pool, so what a window gives back serves any layer.
//
// With two full layers (F) and four windowed ones (W), a long sequence holds the pages marked #:
//
//   group 0  F F   # # # # # # # #
//   group 1  W W   . . . . . . # #
//   group 2  W W   . . . . . . # #

#include <cstddef>
#include <span>
#include <vector>

namespace tandem {

// What one layer keeps in the KV cache.
struct PagePart {
  size_t bytes = 0;  // For each page.
  int window = 0;    // The positions that the layer sees; 0 is all.
  int stage = 0;     // Of the pipeline.
};

struct CacheGroups {
  bool operator==(const CacheGroups&) const = default;

  struct Place {
    bool operator==(const Place&) const = default;

    int group = 0;
    size_t offset = 0;  // Within a page of that group.
  };

  // The groups of each pipeline stage, with the sizes of page that waste least. All stages use the
  // leader's page tables, so they differ only in that size and in their places. Parts that are all
  // of one kind make one group.
  static std::vector<CacheGroups> Arrange(std::span<const PagePart> parts, int stages);

  int count() const { return full + windowed; }
  // Of one page in every group.
  size_t total_page_bytes() const { return count() * page_bytes; }
  // The first position that a windowed layer may read for a row at `position`.
  int FirstInWindow(int position) const;

  int full = 1;  // These groups come first.
  int windowed = 0;
  int window = 0;  // The longest of any layer.
  size_t page_bytes = 0;
  std::vector<Place> places;  // For each part. Those of other stages' parts mean nothing.
};

}  // namespace tandem
