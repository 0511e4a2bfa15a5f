#include "engine/cache/cache_groups.h"

#include <algorithm>
#include <utility>

#include "kernels/paged_cache.h"

namespace tandem {
namespace {

// Each group adds a page table to every sequence of every step.
constexpr int kMaxCacheGroups = 16;

// Fills pages of at most `capacity` bytes with the full parts in order, and then with the others.
CacheGroups DealParts(std::span<const PagePart> parts, size_t capacity) {
  CacheGroups groups = {.full = 0, .places = std::vector<CacheGroups::Place>(parts.size())};
  for (const bool windowed : {false, true}) {
    int& count = windowed ? groups.windowed : groups.full;
    size_t used = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      if ((parts[i].window > 0) != windowed) continue;
      if (count == 0 || used + parts[i].bytes > capacity) {
        ++count;
        used = 0;
      }
      groups.places[i] = {groups.count() - 1, used};
      used += parts[i].bytes;
      groups.page_bytes = std::max(groups.page_bytes, used);
      groups.window = std::max(groups.window, parts[i].window);
    }
  }
  return groups;
}

}  // namespace

CacheGroups CacheGroups::Arrange(std::span<const PagePart> parts) {
  if (parts.empty()) return {};
  size_t total = 0;
  size_t largest = 0;
  for (const PagePart& part : parts) {
    total += part.bytes;
    largest = std::max(largest, part.bytes);
  }
  CacheGroups best = DealParts(parts, total);
  if (best.count() == 1) return best;
  // From few groups to many, so that of equal arrangements the one with the fewest stays.
  for (size_t layers = total / largest; layers > 0; --layers) {
    CacheGroups groups = DealParts(parts, layers * largest);
    if (groups.count() > kMaxCacheGroups) break;
    if (groups.total_page_bytes() < best.total_page_bytes()) best = std::move(groups);
  }
  return best;
}

int CacheGroups::FirstInWindow(int position) const {
  return std::max(0, position + 1 - window) / kWindowAlignment * kWindowAlignment;
}

}  // namespace tandem
