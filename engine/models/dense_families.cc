// The families with grouped-query attention in every layer: Llama, Mistral, Qwen2, Qwen3 and
// Qwen3-MoE.

#include "engine/models/dense_families.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "engine/models/architecture.h"
#include "engine/models/decoder.h"
#include "engine/models/size_limits.h"

namespace tandem {
namespace {

constexpr int64_t kMaxAttentionWidth = 1 << 24;

// Where a family's layers differ from the plainest.
struct DenseTraits {
  std::optional<int> head_dim;  // If the config gives none. Unset, the heads share the hidden size.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
};

AttentionShape ReadHeads(const Config& config, int hidden, std::optional<int> usual_head_dim) {
  AttentionShape shape = {.heads = config.Int("num_attention_heads")};
  shape.kv_heads = config.Int("num_key_value_heads", shape.heads);
  shape.head_dim = config.Int("head_dim", usual_head_dim.value_or(hidden / shape.heads));
  if (shape.heads % shape.kv_heads != 0) {
    config.Refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  if (shape.head_dim == 0 || shape.head_dim % 2 != 0 ||
      int64_t{shape.heads} * shape.head_dim > kMaxAttentionWidth) {
    config.Refuse("head_dim", absl::StrCat("heads of ", shape.head_dim, " are not supported"));
  }
  return shape;
}

// A stack of equal layers without windows.
DecoderSpec DenseSpec(const Config& config, const DenseTraits& traits) {
  const std::string activation = config.String("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.Refuse("hidden_act", "only silu is supported");
  }
  DecoderSpec spec = {.hidden = config.Int("hidden_size"),
                      .tied_embeddings = config.Bool("tie_word_embeddings", false),
                      .norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", 1e-6))};
  AttentionConfig attention = {.hidden = spec.hidden,
                               .shape = ReadHeads(config, spec.hidden, traits.head_dim),
                               .qkv_bias = traits.qkv_bias,
                               .output_bias = traits.output_bias};
  if (traits.head_norms) attention.head_norm_epsilon = spec.norm_epsilon;
  if (!config.status().ok()) return spec;

  spec.vocab_size = config.Int("vocab_size");
  const MlpConfig mlp = {spec.hidden, config.Int("intermediate_size"), traits.mlp_bias};
  const int layers = config.Int("num_hidden_layers");
  if (layers > kMaxLayers) {
    config.Refuse("num_hidden_layers", absl::StrCat("at most ", kMaxLayers, " are supported"));
    return spec;
  }
  spec.layers.assign(layers, {attention, mlp});
  spec.rotary.emplace(config, attention.shape.head_dim);
  spec.context_length = spec.rotary->context_length();
  return spec;
}

// Gives the config's window to the layers that layer_types names, or else to those from `first` on.
void AddWindows(const Config& config, int first, DecoderSpec& spec) {
  if (config.IsNull("sliding_window")) return;
  const int window = config.Int("sliding_window", 4096);
  const std::vector<std::string> types = config.Strings("layer_types");
  const auto known = [](const std::string& type) {
    return type == "sliding_attention" || type == "full_attention";
  };
  if (!types.empty() &&
      (types.size() != spec.layers.size() || !std::ranges::all_of(types, known))) {
    return config.Refuse("layer_types", "each layer must be full_attention or sliding_attention");
  }
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    const bool slides = types.empty() ? index >= first : types[index] == "sliding_attention";
    if (slides) std::get<AttentionConfig>(spec.layers[index].attention).shape.window = window;
  }
}

void AddQwenWindows(const Config& config, DecoderSpec& spec) {
  if (!config.Bool("use_sliding_window", false)) return;
  AddWindows(config, config.Int("max_window_layers", 28, 0), spec);
}

DecoderSpec LlamaSpec(const ModelSource& source) {
  const Config& config = source.config;
  const bool bias = config.Bool("attention_bias", false);
  return DenseSpec(
      config, {.qkv_bias = bias, .output_bias = bias, .mlp_bias = config.Bool("mlp_bias", false)});
}

DecoderSpec MistralSpec(const ModelSource& source) {
  DecoderSpec spec = DenseSpec(source.config, {});
  AddWindows(source.config, /*first=*/0, spec);
  return spec;
}

DecoderSpec Qwen2Spec(const ModelSource& source) {
  DecoderSpec spec = DenseSpec(source.config, {.qkv_bias = true});
  AddQwenWindows(source.config, spec);
  return spec;
}

DecoderSpec Qwen3MoeSpec(const ModelSource& source) {
  const Config& config = source.config;
  const bool bias = config.Bool("attention_bias", false);
  DecoderSpec spec = DenseSpec(config, {.qkv_bias = bias, .output_bias = bias, .head_norms = true});
  if (config.Bool("use_sliding_window", false)) AddWindows(config, /*first=*/0, spec);

  ExpertsConfig experts = ExpertsConfig::Read(
      config, {.score = ExpertScore::kSoftmax, .normalize = false, .selection_bias = false});
  // Some releases keep this key of Qwen2's, but have no shared expert.
  experts.shared_width = 0;
  experts.shared_gate = false;
  const int step = config.Int("decoder_sparse_step", 1);
  const std::vector<int> unrouted = config.Ints("mlp_only_layers");
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    const bool routes = (index + 1) % step == 0 && std::ranges::count(unrouted, index) == 0;
    if (routes) spec.layers[index].mlp = experts;
  }
  return spec;
}

constexpr std::array kDenseArchitectures = {
    Architecture{"LlamaForCausalLM", "llama", LoadFamily<LlamaSpec>},
    Architecture{"MistralForCausalLM", "mistral", LoadFamily<MistralSpec>},
    Architecture{"Qwen2ForCausalLM", "qwen2", LoadFamily<Qwen2Spec>},
    Architecture{"Qwen3ForCausalLM", "qwen3", LoadFamily<Qwen3Spec>},
    Architecture{"Qwen3MoeForCausalLM", "qwen3_moe", LoadFamily<Qwen3MoeSpec>},
};

}  // namespace

DecoderSpec Qwen3Spec(const ModelSource& source) {
  const bool bias = source.config.Bool("attention_bias", false);
  DecoderSpec spec = DenseSpec(
      source.config, {.head_dim = 128, .qkv_bias = bias, .output_bias = bias, .head_norms = true});
  AddQwenWindows(source.config, spec);
  return spec;
}

std::span<const Architecture> DenseArchitectures() { return kDenseArchitectures; }

}  // namespace tandem
