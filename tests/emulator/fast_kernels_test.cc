// What an H100 adds: library calls, whose twins run here, FP8 arithmetic and dependent launches.

#include <cuda_runtime_api.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "tests/emulator/machine.h"
#include "tests/emulator/open_emulator.h"
#include "tests/engine/random_mixes.h"
#include "tests/kernels/harness.h"
#include "tests/kernels/random_matrix.h"
#include "worker/kernel_check/report.h"
#include "worker/kernel_check/trial.h"

namespace tandem {
namespace {

class OnAnH100 : public testing::Test {
 protected:
  using Kind = Operation::Kind;

  void SetUp() override { setenv("TANDEM_EMULATOR_CARD", "h100", /*replace=*/1); }
  void TearDown() override { unsetenv("TANDEM_EMULATOR_CARD"); }

  // The card's memory is the default one's, and the workspace so small that rows go in pieces.
  static std::unique_ptr<Backend> Open(CudaOptions options = {}) {
    options.workspace_bytes = 20 << 10;
    return OpenEmulator(options);
  }

  // Returns the names of the kernels.
  static std::set<std::string> CompareWithPortable(Backend& backend, const Operation& operation) {
    FastKernels& fast = *backend.fast_kernels();
    const auto trial = Must(KernelTrial::Create(backend, operation, 70));
    std::set<std::string> names;
    for (const int rows : {fast.LeastRows(operation), 70}) {
      fast.Use({});
      emulator::counts() = {};
      const Values expected = Must(trial->Result(rows));
      EXPECT_EQ(emulator::counts().library_calls, 0);
      EXPECT_GT(std::set(expected.begin(), expected.end()).size(), expected.size() / 20);
      for (const FastKernelInfo& kernel : fast.For(operation)) {
        SCOPED_TRACE(operation.name() + " by " + kernel.name);
        names.insert(kernel.name);
        fast.Use({{operation.name(), {{0, kernel.name}}}});
        emulator::counts() = {};
        const Values result = Must(trial->Result(rows));
        EXPECT_GT(emulator::counts().library_calls, 0);
        EXPECT_EQ(std::memcmp(result.data(), expected.data(), sizeof(float) * result.size()), 0);
      }
    }
    return names;
  }
};

TEST_F(OnAnH100, EveryLibraryCallHasValidArgumentsAndThePortableBits) {
  const std::unique_ptr<Backend> backend = Open({.fp8_arithmetic = true});
  std::set<std::string> names;
  for (const Operation& operation :
       std::vector<Operation>{{Kind::kProduct, {47, 333, DType::kBFloat16}},
                              {Kind::kProduct, {80, 160, DType::kFloat16, true, {.limit = 1}}},
                              {Kind::kProduct, {24, 40, DType::kBFloat16, false, {}, 3}},
                              {Kind::kExperts, {48, 72, DType::kBFloat16, true, {}, 5}, 3},
                              {Kind::kProduct, {48, 384, DType::kFloat8, true, {}, 1, 128}},
                              {Kind::kProduct, {9, 128, DType::kFloat8, false, {}, 2, 128}},
                              {Kind::kExperts, {20, 256, DType::kFloat8, false, {}, 4, 128}, 2},
                              {Kind::kProduct, {40, 96, DType::kInt4Zero, true}},
                              {Kind::kExperts, {20, 64, DType::kMxFloat4, false, {}, 4}, 2},
                              {.kind = Kind::kAttention, .attention = {2, 2, 40}},
                              {.kind = Kind::kAttention, .attention = {2, 1, 128, 90}}}) {
    names.merge(CompareWithPortable(*backend, operation));
  }
  EXPECT_EQ(names.size(), 18);
}

TEST_F(OnAnH100, Float32AndAnFp8CacheHaveNoFastKernel) {
  EXPECT_EQ(Open({Precision::kFloat32})->fast_kernels(), nullptr);
  const Operation fp8 = {.kind = Kind::kAttention, .attention = {2, 1, 128, 0, false, true}};
  EXPECT_TRUE(Open()->fast_kernels()->For(fp8).empty());
}

TEST_F(OnAnH100, OnlyOurOwnKernelsWidenWeightsAndTheyAreExperimental) {
  const Operation fp8 = {Kind::kProduct, {32, 128, DType::kFloat8, false, {}, 1, 128}};
  const std::vector<FastKernelInfo> kernels = Open()->fast_kernels()->For(fp8);
  EXPECT_EQ(kernels.size(), 4);
  EXPECT_THAT(kernels, testing::Each(testing::Field(&FastKernelInfo::experimental, true)));
}

TEST_F(OnAnH100, Fp8ArithmeticIsNearTheExactProductInAnyChunks) {
  const auto run = [](std::unique_ptr<Backend> backend, int chunk) {
    Device device(std::move(backend));
    const auto weights = RandomMatrix(device, {40, 384, DType::kFloat8, false, {}, 1, 128}, 1);
    Values values = RandomValues(21 * 384, 2);
    std::fill_n(values.begin(), 128, 0);
    return MultiplyInChunks(device, device.Put(values, 384), *weights, {}, chunk);
  };
  const Values whole = run(Open({.fp8_arithmetic = true}), 21);
  const Values exact = run(NewPlainBackend(), 21);
  double squared_errors = 0;
  double squares = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    squared_errors += std::pow(whole[i] - exact[i], 2);
    squares += std::pow(exact[i], 2);
  }
  // Rounding to three bits of mantissa errs by 2.7% of a value, as a root mean square.
  EXPECT_NEAR(std::sqrt(squared_errors / squares), 0.027, 0.005);
  EXPECT_EQ(run(Open({.fp8_arithmetic = true}), 4), whole);
  EXPECT_NE(Open({.fp8_arithmetic = true})->numeric_class(), Open()->numeric_class());
}

TEST(FastKernels, OtherCardsHaveNoneAndRefuseFp8Arithmetic) {
  EXPECT_EQ(OpenEmulator()->fast_kernels(), nullptr);
  EXPECT_THAT(ErrorOf(OpenCudaDevice(EmulatedModule(), {.fp8_arithmetic = true})),
              testing::HasSubstr("--fp8-arithmetic needs an sm_90 GPU"));
}

TEST(FastKernels, TheFastestThatHasPassedIsChosen) {
  const KernelReport report = {
      .verdicts = {{"good", {}}, {"bad", {false, "it differs"}}, {"new", {true, ""}}},
      .timings = {{"op", 32, "", 5},
                  {"op", 32, "good", 6},
                  {"op", 32, "bad", 1},
                  {"op", 64, "", 9},
                  {"op", 64, "good", 7},
                  {"op", 64, "new", 2}}};
  EXPECT_EQ(report.Choose(false), (KernelChoices{{"op", {{1, ""}, {33, "good"}}}}));
  EXPECT_EQ(report.Choose(true), (KernelChoices{{"op", {{1, ""}, {33, "new"}}}}));
  EXPECT_EQ(report.dropped(), 1);
  EXPECT_EQ(Must(KernelReport::FromJson(report.ToJson())).Table(false), report.Table(false));
}

TEST(DependentLaunches, AreOffByDefaultAndChangeNoBit) {
  emulator::counts() = {};
  CheckRandomMixes("llama", OpenEmulator(), 2);
  EXPECT_EQ(emulator::counts().early_starts, 0);
  // Together they have every kind of layer.
  for (const char* config : {"llama", "glm", "kimi_k3", "deepseek_v4", "gemma4", "qwen3_5"}) {
    CheckRandomMixes(config, OpenEmulator({.dependent_launches = true}), 6);
  }
  EXPECT_GT(emulator::counts().early_starts, 100);
}

// Copies 16 bytes that a memset before it writes, and only then waits.
void ReadTooEarly(const void* /*kernel*/, const void* params) {
  emulator::StartCopy(emulator::running.shared, *static_cast<void* const*>(params));
  emulator::AwaitEarlierKernels();
}

TEST(DependentLaunchesDeathTest, TheEmulatorCatchesAReadBeforeTheWait) {
  const auto launch = [] {
    const int kernel = 0;
    emulator::RegisterKernel(&kernel, ReadTooEarly, sizeof(void*));
    void* memory = nullptr;
    void* argument = static_cast<void*>(&memory);
    cudaLaunchAttribute attribute = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
    cudaLaunchConfig_t config = {dim3(1), dim3(32), 16, nullptr, &attribute, 1};
    cudaMalloc(&memory, 16);
    cudaStreamCreateWithFlags(&config.stream, 0);
    cudaMemsetAsync(memory, 1, 16, config.stream);
    cudaLaunchKernelExC(&config, &kernel, &argument);
    cudaStreamSynchronize(config.stream);
  };
  EXPECT_DEATH(launch(), "reads before its wait");
}

}  // namespace
}  // namespace tandem
