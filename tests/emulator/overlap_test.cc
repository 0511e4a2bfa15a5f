// The scheduler on the emulator, which runs no work until the host waits for it.

#include <gtest/gtest.h>

#include <set>

#include "tests/emulator/kernel_log.h"
#include "tests/emulator/machine.h"
#include "tests/emulator/open_emulator.h"
#include "tests/engine/random_mixes.h"
#include "tests/worker/bench.h"

namespace tandem {
namespace {

v1::OpenOrder OpeningWith(const SamplingSettings& policy, int max_tokens) {
  v1::OpenOrder open = Opening({1, 2, 3}, max_tokens);
  *open.mutable_policy() = ToWire(policy);
  return open;
}

std::vector<std::string> WithoutOverlap(const std::string& config, const v1::OpenOrder& open) {
  Bench bench(LoadTinyConfig(config, OpenEmulator()), {.overlaps = false});
  const Bench::Request& request = bench.Start(open);
  bench.Run();
  return request.rows;
}

class CudaOverlap : public testing::TestWithParam<std::string> {};

TEST_P(CudaOverlap, InSteadyDecodingTheNextStepIsSubmittedBeforeTheLastIsCollected) {
  constexpr int kTokens = 12;
  const std::vector<v1::OpenOrder> openings = {
      OpeningWith({.top_p = 0.9}, kTokens), OpeningWith({.penalties = {.repeat = 2}}, kTokens),
      OpeningWith({.mirostat = MirostatSettings()}, kTokens)};
  Bench bench(LoadTinyConfig(GetParam(), OpenEmulator()));
  std::vector<const Bench::Request*> requests(openings.size());
  for (size_t i = 0; i < openings.size(); ++i) requests[i] = &bench.Start(openings[i]);
  bench.Run(3);

  for (int step = 3; step < kTokens; ++step) {
    emulator::counts() = {};
    std::set<int64_t> graphs_before_a_kernel;
    emulator::ObserveKernels([&](const emulator::KernelRun& /*run*/) {
      graphs_before_a_kernel.insert(emulator::counts().graph_launches);
    });
    bench.Run(1);
    emulator::ObserveKernels(nullptr);
    // The one wait ran the last step's kernels, and this step's graph had been launched by then.
    EXPECT_EQ(emulator::counts().waits, 1);
    EXPECT_EQ(graphs_before_a_kernel, std::set<int64_t>{1});
    EXPECT_EQ(emulator::counts().allocations, 0);
    EXPECT_EQ(bench.load().passes, step + 1);
    EXPECT_EQ(requests[0]->rows.size(), step);
  }
  bench.Run();
  for (size_t i = 0; i < openings.size(); ++i) {
    EXPECT_EQ(requests[i]->rows, WithoutOverlap(GetParam(), openings[i]));
  }
}

INSTANTIATE_TEST_SUITE_P(CudaStep, CudaOverlap, testing::ValuesIn(TinyConfigs()),
                         [](const auto& test) { return test.param; });

// Neither model has a drafter of its own, whose rounds would wait too.
TEST(CudaStep, AVerifiedDraftCostsOneWait) {
  constexpr int kLength = 6;
  for (const char* config : {"some_windows", "qwen3_5"}) {
    Bench bench(LoadTinyConfig(config, OpenEmulator()));
    v1::OpenOrder open = OpeningWith({.penalties = {.frequency = 0.5}}, 24);
    const Bench::Request& plain = bench.Start(open);
    bench.Run();
    open.set_speculation(v1::SPECULATION_ALWAYS);
    open.mutable_step()->set_credit(0);
    const Bench::Request& drafted = bench.Start(open);
    bench.Run();
    for (const int right : {0, kLength, 3, kLength}) {
      const int first = drafted.rows.size();
      bench.Step(drafted, DraftOf(plain, first, kLength, right));
      emulator::counts() = {};
      bench.Run();
      EXPECT_EQ(drafted.rows.size(), first + right + 1);
      EXPECT_EQ(emulator::counts().waits, 1) << config << right;
    }
    EXPECT_TRUE(std::equal(drafted.rows.begin(), drafted.rows.end(), plain.rows.begin()));
  }
}

TEST(CudaStep, BatchesOfNineToSixteenRowsShareOneGraph) {
  Bench bench(LoadTinyConfig("llama", OpenEmulator()));
  for (int i = 0; i < 16; ++i) bench.Start(Opening({i}, 5 + i));
  bench.Run(4);
  for (int rows = 16; rows >= 9; --rows) {
    emulator::counts() = {};
    bench.Run(1);
    EXPECT_EQ(emulator::counts().graph_launches, 1) << rows;
    EXPECT_EQ(emulator::counts().kernel_launches, kLogitKernels) << rows;  // That of the draws.
  }
  EXPECT_EQ(bench.load().running, 9);
}

}  // namespace
}  // namespace tandem
