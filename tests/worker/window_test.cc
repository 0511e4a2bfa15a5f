// Layers with sliding windows, in the scheduler and its prefix cache.

#include <gmock/gmock.h>

#include <random>

#include "absl/strings/str_format.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/temporary_folder.h"
#include "tests/worker/bench.h"

namespace tandem {
namespace {

constexpr int kLongPrompt = 20'000;

// Two layers, of which the last `windowed` see 128 positions.
std::unique_ptr<Engine> LoadWindowed(int windowed, const EngineLimits& limits) {
  const TemporaryFolder folder;
  folder.Write("config.json",
               absl::StrFormat(R"({"model_type": "qwen2", "vocab_size": 50, "hidden_size": 8,
                   "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1,
                   "max_position_embeddings": 32768, "use_sliding_window": true,
                   "sliding_window": 128, "max_window_layers": %d})",
                               2 - windowed));
  const LoadOptions options = {.limits = limits, .synthetic_weights = true};
  return Must(LoadEngine(folder.path(), NewCpuBackend(Precision::kBFloat16, 1), options)).engine;
}

std::vector<TokenId> RandomPrompt(int length, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<TokenId> prompt(length);
  for (TokenId& token : prompt) token = random() % 50;
  return prompt;
}

class Windows : public testing::TestWithParam<int> {
 protected:
  static std::vector<std::string> Fresh(const v1::OpenOrder& open) {
    Bench bench(LoadWindowed(GetParam(), {}));
    const Bench::Request& request = bench.Start(open);
    bench.Run();
    return request.rows;
  }
};

TEST_P(Windows, ALongSequenceHoldsUnderATenthOfItsLengthInWindowedLayers) {
  const int windowed = GetParam();
  Bench bench(LoadWindowed(windowed, {.cache_tokens = 32'768}));
  const Bench::Request& request = bench.Start(Opening(RandomPrompt(kLongPrompt, 1), 16));
  int most_used = 0;  // By the sequence and the prefix cache together.
  while (request.rows.size() < 16) {
    bench.Run(1);
    most_used = std::max(most_used, bench.load().cache_tokens - bench.load().free_tokens);
  }
  // A token of cache is a position in both layers.
  const int full_positions = (2 - windowed) * (kLongPrompt + 16);
  const int positions_in_each_window = (2 * most_used - full_positions) / windowed;
  RecordProperty("positions_in_each_window", positions_in_each_window);
  EXPECT_GT(positions_in_each_window, 128);
  EXPECT_LT(positions_in_each_window, kLongPrompt / 10);
  EXPECT_TRUE(bench.idle());
}

TEST_P(Windows, APromptResumesAtItsEndAndWhereOthersHaveLeftIt) {
  Bench bench(LoadWindowed(GetParam(), {.max_batch_tokens = 100}));
  const std::vector<TokenId> first = RandomPrompt(1500, 1);
  const auto cached_tokens = [&](int shared, const std::vector<TokenId>& rest) {
    std::vector<TokenId> prompt(first.begin(), first.begin() + shared);
    prompt.insert(prompt.end(), rest.begin(), rest.end());
    const Bench::Request& request = bench.Start(Opening(prompt, 300));
    bench.Run();
    EXPECT_EQ(request.rows, Fresh(Opening(prompt, 300)));
    return request.cached_tokens;
  };
  EXPECT_EQ(cached_tokens(1500, {}), 0);
  EXPECT_EQ(cached_tokens(1500, {}), 1488);
  EXPECT_EQ(cached_tokens(1500, RandomPrompt(200, 2)), 1488);
  // The window before position 800 is gone, until a request has shown that it is wanted.
  EXPECT_EQ(cached_tokens(800, RandomPrompt(400, 3)), 0);
  EXPECT_EQ(cached_tokens(800, RandomPrompt(400, 4)), 800);
  EXPECT_TRUE(bench.idle());
}

TEST_P(Windows, RandomTrafficOnASmallCacheGivesEachItsOwnAnswer) {
  for (const bool overlaps : {false, true}) {
    std::mt19937 random(overlaps ? 1 : 2);
    Bench bench(LoadWindowed(GetParam(), {.cache_tokens = 800, .max_batch_tokens = 70}),
                {.overlaps = overlaps});
    std::vector<std::pair<v1::OpenOrder, const Bench::Request*>> requests;
    for (int i = 0; i < 24; ++i) {
      std::vector<TokenId> prompt = RandomPrompt(1 + random() % 600, i % 3);
      prompt[random() % prompt.size()] = i;
      const v1::OpenOrder open = Opening(prompt, 1 + random() % 200, 1000 - i);
      requests.emplace_back(open, &bench.Start(open));
      bench.Run(random() % 20);
    }
    bench.Run();
    int cached_tokens = 0;
    for (const auto& [open, request] : requests) {
      ASSERT_EQ(request->rows, Fresh(open));
      cached_tokens += request->cached_tokens;
    }
    EXPECT_GT(cached_tokens, 0);
    EXPECT_GT(bench.load().preemptions, 0);
    EXPECT_TRUE(bench.idle());
  }
}

INSTANTIATE_TEST_SUITE_P(Scheduler, Windows, testing::Values(1, 2));

}  // namespace
}  // namespace tandem
