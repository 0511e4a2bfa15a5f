// How many kernels a layer of a decode step launches. The models have the real ones' numbers of
// heads and experts, which decide what fits into a product's launch, and are otherwise small.

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "engine/load.h"
#include "tests/emulator/kernel_log.h"
#include "tests/emulator/open_emulator.h"
#include "tests/temporary_folder.h"

namespace tandem {
namespace {

constexpr const char* kDenseConfig = R"(
  "architectures": ["Qwen3ForCausalLM"], "num_attention_heads": 32, "num_key_value_heads": 8,
  "head_dim": 8)";

// GLM-5.2's: every layer has an indexer, routed experts and a shared one.
constexpr const char* kLatentConfig = R"(
  "model_type": "glm_moe_dsa", "first_k_dense_replace": 0, "num_attention_heads": 64,
  "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 64,
  "v_head_dim": 8, "moe_intermediate_size": 8, "n_routed_experts": 256, "num_experts_per_tok": 8,
  "n_shared_experts": 1, "n_group": 1, "topk_group": 1, "index_n_heads": 32, "index_head_dim": 64,
  "index_topk": 160, "routed_scaling_factor": 2.5)";

// Of a step that is replayed as a graph. One sequence is long enough for its keys to be split.
int LaunchesOfAStep(const std::string& config, int layers, int streams) {
  constexpr int kLongContext = 260;
  const TemporaryFolder folder;
  folder.Write("config.json", absl::StrCat("{", config, R"(, "hidden_size": 32, "vocab_size": 50,
      "intermediate_size": 32, "max_position_embeddings": 512, "num_hidden_layers": )",
                                           layers, "}"));
  const std::shared_ptr<Backend> backend = OpenEmulator();
  const auto model = std::make_shared<const LoadedModel>(
      Must(LoadWeights(folder.path(), *backend, {.synthetic_weights = true})));
  const auto engine = Must(Engine::Create(backend, std::make_shared<Communicator>(), model, {}));
  std::vector<std::unique_ptr<SequenceState>> states;
  StackedStep step = {{{RowState::kPerSequence, {}, std::vector<TokenId>(streams, 1)}}, {0}};
  for (int i = 0; i < streams; ++i) {
    step.groups[0].states.push_back(states.emplace_back(Must(engine->NewState())).get());
  }
  emulator::SkipKernels(true);
  Must(engine->Forward(
      {{{RowState::kShared, {states[0].get()}, std::vector<TokenId>(kLongContext, 1)}}}));
  Must(backend->Download(Must(engine->Forward(step)).logits));
  KernelLog log;
  Must(backend->Download(Must(engine->Forward(step)).logits));
  emulator::SkipKernels(false);
  return static_cast<int>(log.runs().size());
}

int LaunchesOfALayer(const std::string& config, int streams) {
  return LaunchesOfAStep(config, 2, streams) - LaunchesOfAStep(config, 1, streams);
}

TEST(Launches, ADenseLayer) {
  for (const int streams : {1, 4}) EXPECT_EQ(LaunchesOfALayer(kDenseConfig, streams), 6) << streams;
  // The two norms are launches of their own.
  for (const int streams : {16, 256})
    EXPECT_EQ(LaunchesOfALayer(kDenseConfig, streams), 8) << streams;
}

TEST(Launches, ALatentLayerWithAnIndexerAndExperts) {
  for (const int streams : {1, 4})
    EXPECT_EQ(LaunchesOfALayer(kLatentConfig, streams), 14) << streams;
  EXPECT_EQ(LaunchesOfALayer(kLatentConfig, 16), 21);
  EXPECT_EQ(LaunchesOfALayer(kLatentConfig, 256), 32);
}

}  // namespace
}  // namespace tandem
