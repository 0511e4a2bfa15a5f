#include "engine/cache/cache_groups.h"

#include <gmock/gmock.h>

#include <set>
#include <tuple>
#include <utility>

namespace tandem {
namespace {

constexpr size_t kLayerBytes = 64;

CacheGroups ArrangeLayers(int full, int windowed) {
  std::vector<PagePart> parts(windowed, {kLayerBytes, 128});
  parts.resize(windowed + full, {kLayerBytes});
  return CacheGroups::Arrange(parts, /*stages=*/1)[0];
}

TEST(CacheGroups, LayersOfOneKindAreOneGroup) {
  EXPECT_EQ(std::pair(ArrangeLayers(30, 0).full, ArrangeLayers(30, 0).windowed), std::pair(1, 0));
  EXPECT_EQ(std::pair(ArrangeLayers(0, 30).full, ArrangeLayers(0, 30).windowed), std::pair(0, 1));
  EXPECT_EQ(ArrangeLayers(0, 30).page_bytes, 30 * kLayerBytes);
}

TEST(CacheGroups, CountsWithACommonFactorWasteNothing) {
  const CacheGroups groups = ArrangeLayers(8, 40);
  EXPECT_EQ(std::pair(groups.full, groups.windowed), std::pair(1, 5));
  EXPECT_EQ(groups.total_page_bytes(), 48 * kLayerBytes);
}

TEST(CacheGroups, StagesHaveTheSameGroupsAndPagesOfTheirOwnSize) {
  std::vector<PagePart> parts(4, {kLayerBytes, 128, /*stage=*/0});
  parts.resize(6, {kLayerBytes, 0, 0});
  parts.resize(8, {kLayerBytes, 64, 1});
  const std::vector<CacheGroups> stages = CacheGroups::Arrange(parts, 3);
  for (const CacheGroups& groups : stages) {
    EXPECT_EQ(std::tuple(groups.full, groups.windowed, groups.window), std::tuple(1, 2, 128));
  }
  EXPECT_EQ(stages[0].page_bytes, 2 * kLayerBytes);
  EXPECT_EQ(stages[1].page_bytes, kLayerBytes);
  EXPECT_EQ(stages[2].page_bytes, 0);
  EXPECT_EQ(std::pair(stages[1].places[6].group, stages[1].places[7].group), std::pair(1, 2));
}

TEST(CacheGroups, AnyCountsGiveEachLayerItsOwnPlaceAndWasteLittle) {
  for (int full = 1; full <= 64; ++full) {
    for (int windowed = 1; windowed <= 64; ++windowed) {
      const CacheGroups groups = ArrangeLayers(full, windowed);
      std::set<std::pair<int, size_t>> places;
      for (int layer = 0; layer < full + windowed; ++layer) {
        const auto [group, offset] = groups.places[layer];
        ASSERT_EQ(group >= groups.full, layer < windowed);
        ASSERT_LE(offset + kLayerBytes, groups.page_bytes);
        places.emplace(group, offset);
      }
      ASSERT_EQ(places.size(), full + windowed);
      ASSERT_LE(groups.count(), 16);
      ASSERT_LE(groups.total_page_bytes(), 1.15 * (full + windowed) * kLayerBytes);
    }
  }
}

}  // namespace
}  // namespace tandem
