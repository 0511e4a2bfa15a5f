// What a step asks of the CUDA runtime, as the emulator counts it.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <string>
#include <utility>

#include "engine/load.h"
#include "tests/emulator/kernel_log.h"
#include "tests/emulator/machine.h"
#include "tests/emulator/open_emulator.h"
#include "tests/engine/random_mixes.h"
#include "tests/status_helpers.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

constexpr int kVocabulary = 5000;

LoadedEngine LoadOnEmulator(int layers = 2) {
  const TemporaryFolder folder;
  folder.Write(
      "config.json",
      R"({"architectures": ["Qwen3ForCausalLM"], "hidden_size": 32, "intermediate_size": 32,
             "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32,
             "max_position_embeddings": 512, "num_hidden_layers": )" +
          std::to_string(layers) + R"(, "vocab_size": )" + std::to_string(kVocabulary) + "}");
  return Must(LoadEngine(folder.path(), OpenEmulator(), {.synthetic_weights = true}));
}

class EachArchitecture : public testing::TestWithParam<std::string> {};

TEST_P(EachArchitecture, AnyMixEqualsPlainDecoding) {
  // So few multiprocessors that these small passes reach the kernels for full cards too.
  CheckRandomMixes(GetParam(), OpenEmulator({.multiprocessors = 2}), 20);
}

TEST_P(EachArchitecture, DecodingAllocatesNothingWaitsOnceAndMostlyReplaysGraphs) {
  constexpr int kSteps = 24;
  const std::unique_ptr<Engine> engine = LoadTinyConfig(GetParam(), OpenEmulator());
  const std::unique_ptr<SequenceState> state = Must(engine->NewState());
  const StackedStep prompt = {{{RowState::kShared, {state.get()}, std::vector<TokenId>(70, 1)}},
                              {69}};
  Must(engine->backend().Download(Must(engine->Forward(prompt)).logits));
  emulator::counts() = {};
  for (TokenId token = 0; token < kSteps; ++token) {
    Must(engine->ForwardToken(token, state->length(), *state));
  }
  EXPECT_EQ(emulator::counts().allocations, 0);
  EXPECT_EQ(emulator::counts().waits, kSteps);
  EXPECT_GE(emulator::counts().graph_launches, kSteps - 2);
}

INSTANTIATE_TEST_SUITE_P(CudaStep, EachArchitecture, testing::ValuesIn(TinyConfigs()),
                         [](const auto& test) { return test.param; });

TEST(CudaStep, AllocatesNothingWaitsOnceAndReplaysAGraph) {
  const LoadedEngine loaded = LoadOnEmulator();
  Engine& engine = *loaded.engine;
  const std::array states = {Must(engine.NewState()), Must(engine.NewState())};
  const SamplingSettings settings = {.top_p = 0.9};
  const auto count = [&](const StackedStep& step) {
    emulator::counts() = {};
    const Tensor logits = Must(engine.Forward(step)).logits;
    const RowJob job = {.settings = &settings};
    Must(engine.backend().ProcessLogits(std::array{logits.Rows(0, 1), logits.Rows(1, 1)},
                                        std::array{job, job}));
    EXPECT_EQ(emulator::counts().allocations, 0);
    EXPECT_EQ(emulator::counts().waits, 1);
    EXPECT_LT(emulator::counts().bytes_to_host, kVocabulary / 4);
    return emulator::counts();
  };
  count({{{RowState::kShared, {states[0].get()}, std::vector<TokenId>(238, 1)},
          {RowState::kShared, {states[1].get()}, {2, 3}}},
         {237, 239}});

  // New tokens, positions and pages need no new graph. Twice as many segments of keys do.
  for (TokenId token = 0; token < 40; ++token) {
    const bool first_of_its_shape = token == 0 || states[0]->length() == 256;
    const emulator::Counts counts =
        count({{{RowState::kPerSequence, {states[0].get(), states[1].get()}, {token, 9}}}, {0, 1}});
    EXPECT_EQ(counts.graph_launches, first_of_its_shape ? 0 : 1) << token;
    EXPECT_EQ(counts.kernel_launches == kLogitKernels, !first_of_its_shape) << token;
  }
}

TEST(CudaStep, AWaitForSeveralPromptChunksShowsProgressInEachLayer) {
  constexpr int kLayers = 6;
  const LoadedEngine loaded = LoadOnEmulator(kLayers);
  Engine& engine = *loaded.engine;
  int kernels = 0;
  int still = 0;  // Kernels since the count moved.
  int longest_still = 0;
  uint64_t progress = 0;
  emulator::ObserveKernels([&](const emulator::KernelRun& /*run*/) {
    ++kernels;
    const uint64_t earlier = std::exchange(progress, engine.progress());
    still = progress == earlier ? still + 1 : 0;
    longest_still = std::max(longest_still, still);
  });
  const std::unique_ptr<SequenceState> state = Must(engine.NewState());
  const RowGroup chunk = {RowState::kShared, {state.get()}, std::vector<TokenId>(20, 1)};
  Must(engine.Forward({{chunk}}));
  Must(engine.Forward({{chunk}}));
  Must(engine.backend().Download(Must(engine.Forward({{chunk}, {19}})).logits));
  emulator::ObserveKernels(nullptr);
  const int kernels_in_a_layer = kernels / (3 * kLayers);
  EXPECT_LT(longest_still, 2 * kernels_in_a_layer);
}

TEST(CudaStep, TheFirstRequestLoadsNoKernel) {
  emulator::UnloadKernels();
  const LoadedEngine loaded = LoadOnEmulator();
  Engine& engine = *loaded.engine;
  emulator::counts() = {};
  const std::unique_ptr<SequenceState> state = Must(engine.NewState());
  const StackedStep prompt = {{{RowState::kShared, {state.get()}, std::vector<TokenId>(100, 1)}},
                              {99}};
  const Tensor logits = Must(engine.Forward(prompt)).logits;
  const SamplingSettings settings = {.top_p = 0.9};
  Must(engine.backend().ProcessLogits({&logits, 1}, std::array{RowJob{.settings = &settings}}));
  Must(engine.ForwardToken(1, state->length(), *state));
  EXPECT_EQ(emulator::counts().kernels_loaded, 0);
}

TEST(CudaStep, LoadingRunsTheWideKernel) {
  const TemporaryFolder folder;
  folder.Write("config.json",
               R"({"model_type": "llama", "hidden_size": 32, "intermediate_size": 2048,
                   "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 50,
                   "max_position_embeddings": 512})");
  KernelLog log;
  Must(LoadEngine(folder.path(), OpenEmulator(), {.synthetic_weights = true}));
  EXPECT_GT(log.WideProducts(), 0);
}

TEST(CudaStep, RunningOutOfMemoryIsNoFailureOfTheDevice) {
  const LoadedEngine loaded = LoadOnEmulator();
  Engine& engine = *loaded.engine;
  const auto huge = engine.backend().Allocate(size_t{1} << 40);
  EXPECT_EQ(huge.status().code(), absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(Must(engine.ForwardToken(1, 0, *Must(engine.NewState()))).size(), kVocabulary);
}

TEST(CudaStepDeathTest, TheHostCannotTouchTheDevicesMemory) {
  const LoadedEngine loaded = LoadOnEmulator();
  const std::unique_ptr<Buffer> buffer = Must(loaded.engine->backend().Allocate(4));
  EXPECT_DEATH(*static_cast<volatile float*>(buffer->View(1, 1).data) = 1, "");
}

TEST(CudaStepDeathTest, AKernelCannotBeGivenTheHostsMemory) {
  const LoadedEngine loaded = LoadOnEmulator();
  Backend& backend = loaded.engine->backend();
  float value = 0;
  EXPECT_DEATH((backend.Add({&value, 1, 1}, {&value, 1, 1}), backend.EndPass()), "host's memory");
}

}  // namespace
}  // namespace tandem
