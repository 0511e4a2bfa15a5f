#include "engine/cache/cache_groups.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "kernels/paged_cache.h"

namespace tandem {
namespace {

// Each group adds a page table to every sequence of every step.
constexpr int kMaxCacheGroups = 16;

// Fills pages of at most `capacity` bytes with the stage's full parts in order, and then with its
// others. Windowed groups are numbered from 0 too.
CacheGroups DealParts(std::span<const PagePart> parts, int stage, size_t capacity) {
  CacheGroups groups = {.full = 0, .places = std::vector<CacheGroups::Place>(parts.size())};
  for (const bool windowed : {false, true}) {
    int& count = windowed ? groups.windowed : groups.full;
    size_t used = 0;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i].stage != stage || (parts[i].window > 0) != windowed) continue;
      if (count == 0 || used + parts[i].bytes > capacity) {
        ++count;
        used = 0;
      }
      groups.places[i] = {count - 1, used};
      used += parts[i].bytes;
      groups.page_bytes = std::max(groups.page_bytes, used);
    }
  }
  return groups;
}

// The ways to deal one stage's parts, from large pages to small ones.
std::vector<CacheGroups> ListDeals(std::span<const PagePart> parts, int stage) {
  size_t total = 0;
  size_t largest = 1;
  for (const PagePart& part : parts) {
    if (part.stage != stage) continue;
    total += part.bytes;
    largest = std::max(largest, part.bytes);
  }
  std::vector<CacheGroups> deals = {DealParts(parts, stage, total)};
  for (size_t layers = total / largest; layers > 0; --layers) {
    CacheGroups deal = DealParts(parts, stage, layers * largest);
    if (deal.count() > kMaxCacheGroups) break;
    deals.push_back(std::move(deal));
  }
  return deals;
}

// For each stage, the deal with the smallest pages that needs no more groups than these.
struct Arrangement {
  int full = 0;
  int windowed = 0;
  std::vector<const CacheGroups*> deals;
  size_t bytes = 0;  // Of a page in every group of every stage.
};

std::optional<Arrangement> FitDeals(std::span<const std::vector<CacheGroups>> by_stage, int full,
                                    int windowed) {
  Arrangement arrangement = {full, windowed};
  for (const std::vector<CacheGroups>& deals : by_stage) {
    const CacheGroups* best = nullptr;
    for (const CacheGroups& deal : deals) {
      if (deal.full > full || deal.windowed > windowed) continue;
      if (best == nullptr || deal.page_bytes < best->page_bytes) best = &deal;
    }
    if (best == nullptr) return std::nullopt;
    arrangement.deals.push_back(best);
    arrangement.bytes += (full + windowed) * best->page_bytes;
  }
  return arrangement;
}

}  // namespace

std::vector<CacheGroups> CacheGroups::Arrange(std::span<const PagePart> parts, int stages) {
  std::vector<std::vector<CacheGroups>> deals(stages);
  for (int stage = 0; stage < stages; ++stage) deals[stage] = ListDeals(parts, stage);
  // From few groups to many, so that of equal arrangements the one with the fewest stays.
  Arrangement best = {.bytes = SIZE_MAX};
  for (int count = 1; count <= kMaxCacheGroups; ++count) {
    for (int full = count; full >= 0; --full) {
      const std::optional<Arrangement> other = FitDeals(deals, full, count - full);
      if (other && other->bytes < best.bytes) best = *other;
    }
  }
  std::vector<CacheGroups> by_stage;
  for (const CacheGroups* deal : best.deals) {
    CacheGroups& groups = by_stage.emplace_back(*deal);
    groups.full = best.full;
    groups.windowed = best.windowed;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (parts[i].window > 0) groups.places[i].group += best.full;
      groups.window = std::max(groups.window, parts[i].window);
    }
  }
  return by_stage;
}

int CacheGroups::FirstInWindow(int position) const {
  return std::max(0, position + 1 - window) / kWindowAlignment * kWindowAlignment;
}

}  // namespace tandem
