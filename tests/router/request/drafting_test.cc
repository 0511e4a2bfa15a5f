#include <gmock/gmock.h>

#include "router/request/drafting/draft_feed.h"
#include "router/request/drafting/ngram_drafter.h"
#include "router/sampling/policies.h"
#include "tests/status_helpers.h"

namespace tandem {
namespace {

std::vector<TokenId> Tokens(std::string_view text) { return {text.begin(), text.end()}; }

void Commit(std::string_view text, Sampler& sampler) {
  for (const char token : text) ASSERT_EQ(ErrorOf(sampler.CommitToken({token}, {})), "");
}

std::pair<std::string, int> Proposed(std::string_view prompt, std::string_view output) {
  FilterSampler sampler = Must(FilterSampler::Create({}, {}));
  Commit(output, sampler);
  const Proposal proposal = NgramDrafter(Tokens(prompt)).Propose(sampler, output.size() + 5);
  return {{proposal.tokens.begin(), proposal.tokens.end()}, proposal.matched};
}

TEST(NgramDrafter, ProposesWhatFollowedTheLongestMatch) {
  using Result = std::pair<std::string, int>;
  EXPECT_EQ(Proposed("abcdefghij bcXYZ:", "abc"), Result("defgh", 3));
  EXPECT_EQ(Proposed("abcdefghij bcXYZ:", "bc"), Result("XYZ:b", 2));
  EXPECT_EQ(Proposed("abc", "xyz"), Result("", 0));
  EXPECT_EQ(Proposed(":", "xyxy"), Result("xyxyx", 2));
}

TEST(DraftFeed, SendsADraftOnlyWhenTheLastWillNotDo) {
  FilterSampler sampler = Must(FilterSampler::Create({}, {}));
  DraftFeed feed;
  feed.Add(std::make_shared<NgramDrafter>(Tokens("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOP:")));
  const auto first_after = [&](std::string_view text) {
    Commit(text, sampler);
    const std::optional<v1::Draft> draft = feed.Next(sampler, nullptr, 99);
    return draft ? static_cast<char>(draft->tokens(0)) : '-';
  };
  EXPECT_EQ(first_after("a"), 'b');
  EXPECT_EQ(first_after("bcd"), '-');
  EXPECT_EQ(first_after("efghijklmnop"), 'q');
  EXPECT_EQ(first_after("A"), 'B');
  feed.Restart();
  EXPECT_EQ(first_after(""), 'B');
}

}  // namespace
}  // namespace tandem
