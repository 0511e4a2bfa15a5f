#include <gmock/gmock.h>

#include "tests/worker/bench.h"

namespace tandem {
namespace {

class FixedVersions final : public ServedVersions {
 public:
  const std::string& weights_hash() const override { return hash_; }
  SharedAdapter FindAdapter(const std::string& /*hash*/) const override { return nullptr; }
  bool paused() const override { return is_paused; }
  void OnWanted(SessionId /*session*/, const v1::Wanted& /*wanted*/) override {}
  void OnSessionEnded(SessionId /*session*/) override {}
  void Poll(absl::FunctionRef<void()> /*finish_passes*/) override {}
  bool MayReplaceWeights() const override { return false; }
  void ReplaceWeights() override {}

  bool is_paused = false;

 private:
  const std::string hash_ = "new";
};

TEST(Versions, AnOrderForWeightsOrAnAdapterThatHaveGoneIsDropped) {
  FixedVersions versions;
  Bench bench(EngineLimits(), {.versions = &versions});
  const auto start = [&](const std::string& weights, const std::string& adapter) -> auto& {
    v1::OpenOrder open = Opening({1, 2, 3}, 4);
    open.set_weights_hash(weights);
    open.set_adapter_hash(adapter);
    return bench.Start(open);
  };
  const Bench::Request& current = start("new", "");
  const Bench::Request& old_weights = start("old", "");
  const Bench::Request& old_adapter = start("new", "unloaded");
  bench.Run(/*steps=*/20);  // The bench opens a dropped sequence again and again.
  EXPECT_EQ(current.rows, Alone(Opening({1, 2, 3}, 4)));
  for (const Bench::Request* stale : {&old_weights, &old_adapter}) {
    EXPECT_GT(stale->drops, 0);
    EXPECT_THAT(stale->rows, testing::IsEmpty());
  }
}

TEST(Versions, APauseAfterAnyStepStopsThePassesAndChangesNoRow) {
  const v1::OpenOrder open = Opening(std::vector<TokenId>(20, 7), 10);
  for (const bool overlaps : {false, true}) {
    FixedVersions versions;
    Bench bench({.max_batch_tokens = 8}, {.overlaps = overlaps, .versions = &versions});
    const Bench::Request& request = bench.Start(open);
    for (int step = 0; step < 20; ++step) {
      bench.Run(/*steps=*/1);
      const uint64_t passes = bench.load().passes;
      versions.is_paused = true;
      bench.Run();
      EXPECT_EQ(bench.load().passes, passes);
      versions.is_paused = false;
    }
    EXPECT_EQ(request.rows, Alone(open));
    EXPECT_TRUE(bench.idle());
  }
}

}  // namespace
}  // namespace tandem
