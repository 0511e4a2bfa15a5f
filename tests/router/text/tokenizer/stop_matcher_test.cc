#include "router/text/tokenizer/stop_matcher.h"

#include <gtest/gtest.h>

#include <random>

#include "router/text/tokenizer/unicode.h"

namespace tandem {
namespace {

std::shared_ptr<const StopTable> Table(std::vector<std::string> stops) {
  return std::make_shared<StopTable>(std::move(stops));
}

TEST(StopMatcher, KeepsTheStopIfAsked) {
  StopMatcher matcher(Table({"END"}), /*keep_stop=*/true);
  EXPECT_EQ(matcher.Add("go E"), "go E");
  EXPECT_EQ(matcher.Add("NDing"), "ND");
  EXPECT_EQ(matcher.matched(), "END");
}

TEST(StopMatcher, FindsAStopThatOverlapsOneWhichDidNotCount) {
  StopMatcher matcher(Table({"aba"}));
  matcher.set_enabled(false);
  EXPECT_EQ(matcher.Add("xaba"), "xab");
  EXPECT_EQ(matcher.matched(), std::nullopt);
  matcher.set_enabled(true);
  EXPECT_EQ(matcher.Add("bay"), "");
  EXPECT_EQ(matcher.matched(), "aba");
}

TEST(StopMatcher, NeverReleasesPartOfAStop) {
  StopMatcher matcher(Table({"END"}));
  EXPECT_EQ(matcher.Add("go E"), "go ");
  EXPECT_EQ(matcher.Add("N"), "");
  EXPECT_EQ(matcher.Add("Ding"), "");
  EXPECT_EQ(matcher.matched(), "END");
  EXPECT_EQ(matcher.Add("more"), "");
  EXPECT_EQ(matcher.Finish(), "");
}

TEST(StopMatcher, ReleasesAnUnfinishedStopAtTheEnd) {
  StopMatcher matcher(Table({"END", ""}));
  EXPECT_EQ(matcher.Add("go E"), "go ");
  EXPECT_EQ(matcher.Add("N"), "");
  EXPECT_EQ(matcher.Finish(), "EN");
  EXPECT_EQ(matcher.matched(), std::nullopt);
}

TEST(StopMatcher, HoldsALongPrefix) {
  constexpr size_t kCount = 1'000'000;
  StopMatcher matcher(Table({std::string(kCount, 'a') + "b"}));
  size_t released = 0;
  for (size_t i = 0; i < 3 * kCount; ++i) released += matcher.Add("a").size();
  EXPECT_EQ(released, 2 * kCount);
  EXPECT_EQ(matcher.Add("b"), "");
  EXPECT_TRUE(matcher.matched());
}

TEST(StopMatcher, AgreesWithAPlainSearchHoweverTheTextIsCut) {
  std::mt19937 random(1);
  const auto random_text = [&](int max_characters) {
    const char* const alphabet[] = {"a", "a", "b", "한", "핝", "🙂"};
    std::string text;
    for (int n = 1 + random() % max_characters; n > 0; --n) text += alphabet[random() % 6];
    return text;
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const std::vector<std::string> stops = {random_text(6), random_text(4), random_text(4)};
    const std::string text = random_text(20);
    std::string expected = text;
    std::optional<std::string> match;
    for (size_t end = 1; end <= text.size() && !match; ++end) {
      for (const std::string& stop : stops) {
        if (!text.substr(0, end).ends_with(stop) || (match && match->size() > stop.size()))
          continue;
        match = stop;
        expected = text.substr(0, end - stop.size());
      }
    }
    StopMatcher matcher(Table(stops));
    std::string released;
    for (size_t at = 0, size = 0; at < text.size(); at += size) {
      size = random() % 8;
      released += matcher.Add(text.substr(at, size));
      ASSERT_EQ(FindInvalidUtf8(released), std::nullopt);
    }
    ASSERT_EQ(released + matcher.Finish(), expected);
    ASSERT_EQ(matcher.matched(), match);
  }
}

}  // namespace
}  // namespace tandem
