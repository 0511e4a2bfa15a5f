// The scheduler's loop with overlap, which gives the same rows on any backend.

#include <gmock/gmock.h>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/idle_backend.h"
#include "tests/engine/random_mixes.h"
#include "tests/worker/bench.h"

namespace tandem {
namespace {

std::vector<SamplingSettings> Policies() {
  return {{},
          {.temperature = 0},
          {.top_p = 0.9, .penalties = {.repeat = 1.5, .frequency = 0.3, .last_n = 6}},
          {.mirostat = MirostatSettings()}};
}

class Overlap : public testing::TestWithParam<std::string> {
 protected:
  static std::unique_ptr<Engine> Load() {
    return LoadTinyConfig(GetParam(), NewCpuBackend(Precision::kBFloat16, 1));
  }
};

TEST_P(Overlap, EveryPolicyGivesItsRowsAmongOthersThatEndEarly) {
  std::vector<v1::OpenOrder> openings;
  for (const SamplingSettings& policy : Policies()) {
    for (const bool ends_early : {false, true}) {
      v1::OpenOrder& open = openings.emplace_back(Opening({1, 2, 3}, 70));
      *open.mutable_policy() = ToWire(policy);
      open.set_speculation(ends_early ? v1::SPECULATION_AUTO : v1::SPECULATION_UNSPECIFIED);
      for (int token = 0; ends_early && token < 50; token += 9) open.add_end_tokens(token);
    }
  }
  const auto run = [&](bool overlaps) {
    Bench bench(Load(), {.overlaps = overlaps});
    std::vector<const Bench::Request*> requests;
    for (const v1::OpenOrder& open : openings) {
      requests.push_back(&bench.Start(open));
      bench.Run(3);
    }
    bench.Run();
    EXPECT_TRUE(bench.idle());
    std::vector<std::vector<std::string>> rows(requests.size());
    std::ranges::transform(requests, rows.begin(), &Bench::Request::rows);
    return rows;
  };
  const auto expected = run(false);
  ASSERT_EQ(expected[0].size(), 70);
  ASSERT_LT(expected[1].size(), 70);
  EXPECT_EQ(run(true), expected);
}

TEST_P(Overlap, ADraftsRowsAreThePlainOnesUnderEveryPolicy) {
  constexpr int kLength = 7;
  for (const SamplingSettings& policy : Policies()) {
    Bench bench(Load(), {.overlaps = true});
    v1::OpenOrder open = Opening({1, 2, 3}, 50);
    *open.mutable_policy() = ToWire(policy);
    const Bench::Request& plain = bench.Start(open);
    bench.Run();
    open.set_speculation(v1::SPECULATION_ALWAYS);
    open.mutable_step()->set_credit(0);
    const Bench::Request& drafted = bench.Start(open);
    bench.Run();
    for (int right = 0; right <= kLength; ++right) {
      const int first = drafted.rows.size();
      v1::StepOrder step = DraftOf(plain, first, kLength, right);
      step.mutable_draft()->set_matched(99);
      bench.Step(drafted, step);
      bench.Run();
      ASSERT_EQ(drafted.rows.size(), first + right + 1);
    }
    EXPECT_TRUE(std::equal(drafted.rows.begin(), drafted.rows.end(), plain.rows.begin()));
  }
}

INSTANTIATE_TEST_SUITE_P(Scheduler, Overlap, testing::ValuesIn(TinyConfigs()),
                         [](const auto& test) { return test.param; });

TEST(Scheduler, WithOverlapAPassIsQueuedBeforeTheRowOfTheLastIsReported) {
  Bench bench(EngineLimits(), {.overlaps = true});
  const Bench::Request& request = bench.Start(Opening({1}, 10));
  for (int passes = 1; passes <= 10; ++passes) {
    bench.Run(1);
    EXPECT_EQ(bench.load().passes, passes);
    EXPECT_EQ(request.rows.size(), passes - 1);
  }
  bench.Run();
  EXPECT_EQ(bench.load().passes, 10);
  EXPECT_EQ(request.rows, Alone(Opening({1}, 10)));
}

TEST(Scheduler, WithOverlapALikelyDraftIsWaitedFor) {
  Bench bench(EngineLimits(), {.overlaps = true});
  v1::OpenOrder open = Opening({1}, 40);
  const Bench::Request& plain = bench.Start(open);
  bench.Run();
  open.set_speculation(v1::SPECULATION_AUTO);
  const Bench::Request& request = bench.Start(open);
  bench.Run(3);
  v1::StepOrder step = DraftOf(plain, 0, 12, 12);
  step.mutable_draft()->set_matched(99);
  bench.Step(request, step);
  bench.Run();
  EXPECT_GT(request.drafted, 0);
  EXPECT_EQ(request.rows, plain.rows);
}

TEST(Scheduler, WithOverlapALateMaskHoldsUpOnlyItsOwnSequence) {
  Bench bench(EngineLimits(), {.overlaps = true});
  v1::OpenOrder open = Opening({1, 2}, 6);
  open.set_masked(true);
  const Bench::Request& masked = bench.Start(open);
  const Bench::Request& free = bench.Start(Opening({3}, 40));
  for (int index = 0; index < 6; ++index) {
    bench.Run(1 + index % 3);
    bench.Step(masked, MaskOf(index, {~0U, ~0U, ~0U}));
  }
  EXPECT_EQ(free.rows.size(), 11);
  bench.Run();
  EXPECT_EQ(masked.rows, Alone(Opening({1, 2}, 6)));
  EXPECT_EQ(free.rows, Alone(Opening({3}, 40)));
}

TEST(Scheduler, ARowThatFailsLeavesNoPositionAfterItInThePrefixCache) {
  Bench bench(EngineLimits(), {.overlaps = true});
  v1::OpenOrder open = Opening(std::vector<TokenId>(15, 4), 5);
  open.set_masked(true);
  *open.mutable_step()->add_masks() = MaskOf(0, {0, 0, 0}).masks(0);
  const Bench::Request& request = bench.Start(open);
  bench.Run();
  EXPECT_THAT(request.failure, testing::HasSubstr("no token is allowed"));
  EXPECT_EQ(bench.load().passes, 2);  // The second filled the first block.
  EXPECT_EQ(bench.load().prefix_tokens, 0);
}

// Computes nothing, and puts first among each row's candidates one that cannot win.
class MisleadingBackend : public IdleBackend {
 public:
  size_t FreeMemory() const override { return memory_->FreeMemory(); }
  size_t KvBytesPerPage(const AttentionShape& /*shape*/) const override { return 64; }
  absl::StatusOr<std::unique_ptr<Buffer>> Allocate(size_t bytes) override {
    return memory_->Allocate(bytes);
  }
  absl::StatusOr<std::unique_ptr<Matrix>> NewMatrix(const MatrixShape& shape) override {
    return std::make_unique<Matrix>(shape);
  }
  absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(
      std::span<const Tensor> rows, std::span<const RowJob> /*jobs*/) override {
    return std::vector(rows.size(), ProcessedRow{.candidates = {{1, -1000}, {2, 0}}});
  }

 private:
  const std::unique_ptr<Backend> memory_ = NewCpuBackend(Precision::kBFloat16, 1);
};

TEST(Scheduler, ASequenceWhoseDeviceTookAnotherWinnerIsDroppedWithItsState) {
  Bench bench(LoadTinyConfig("some_windows", std::make_shared<MisleadingBackend>()),
              {.overlaps = true});
  const Bench::Request& request = bench.Start(Opening(std::vector<TokenId>(15, 4), 5));
  bench.Run(2);
  EXPECT_EQ(std::pair(request.rows.size(), request.drops), std::pair(1UL, 1));
  EXPECT_EQ(bench.load().prefix_tokens, 0);
}

}  // namespace
}  // namespace tandem
