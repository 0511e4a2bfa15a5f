#include "tests/engine/tiny_engine.h"

#include <random>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kernels/cpu/cpu_backend.h"

namespace tandem {
namespace {

constexpr int kMlpWidth = 56;

std::string RandomSafetensors(uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 0.3);
  std::vector<std::string> entries;
  std::vector<float> data;
  const auto add = [&](const std::string& name, const std::vector<int>& shape, float mean = 0) {
    const size_t begin = data.size();
    const int count = shape[0] * (shape.size() > 1 ? shape[1] : 1);
    for (int i = 0; i < count; ++i) data.push_back(mean + normal(random));
    entries.push_back(absl::StrFormat(R"("%s":{"dtype":"F32","shape":[%s],"data_offsets":[%d,%d]})",
                                      name, absl::StrJoin(shape, ","), 4 * begin, 4 * data.size()));
  };
  add("model.embed_tokens.weight", {kTinyVocabulary, kTinyWidth});
  add("lm_head.weight", {kTinyVocabulary, kTinyWidth});
  add("model.norm.weight", {kTinyWidth}, 1);
  for (const std::string layer : {"model.layers.0.", "model.layers.1."}) {
    const auto linear = [&](const std::string& name, int outputs, int inputs) {
      add(layer + name + "_proj.weight", {outputs, inputs});
      add(layer + name + "_proj.bias", {outputs});
    };
    add(layer + "input_layernorm.weight", {kTinyWidth}, 1);
    add(layer + "post_attention_layernorm.weight", {kTinyWidth}, 1);
    linear("self_attn.q", kTinyWidth, kTinyWidth);
    linear("self_attn.k", kTinyWidth / 2, kTinyWidth);
    linear("self_attn.v", kTinyWidth / 2, kTinyWidth);
    linear("self_attn.o", kTinyWidth, kTinyWidth);
    linear("mlp.gate", kMlpWidth, kTinyWidth);
    linear("mlp.up", kMlpWidth, kTinyWidth);
    linear("mlp.down", kTinyWidth, kMlpWidth);
  }
  const std::string header = "{" + absl::StrJoin(entries, ",") + "}";
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header +
         std::string(reinterpret_cast<const char*>(data.data()), 4 * data.size());
}

}  // namespace

void WriteTinyModel(const TemporaryFolder& folder, uint32_t seed) {
  folder.Write("model.safetensors", RandomSafetensors(seed));
  folder.Write("config.json",
               absl::StrFormat(R"({"model_type": "llama", "num_hidden_layers": 2,
                   "num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": true,
                   "mlp_bias": true, "vocab_size": %d, "hidden_size": %d, "intermediate_size": %d,
                   "max_position_embeddings": %d})",
                               kTinyVocabulary, kTinyWidth, kMlpWidth, kTinyContext));
}

absl::StatusOr<LoadedEngine> LoadTinyEngine(const LoadOptions& options, Precision precision,
                                            int threads, uint32_t seed) {
  const TemporaryFolder folder;
  WriteTinyModel(folder, seed);
  return LoadEngine(folder.path(), NewCpuBackend(precision, threads), options);
}

}  // namespace tandem
