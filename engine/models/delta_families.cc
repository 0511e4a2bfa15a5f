// The families that mix delta attention with full attention: Kimi Linear, Qwen3-Next, and the text
// models of Kimi K3 and Qwen3.5. docs/kimi.md has their equations. Each takes the text model's
// config, or one that holds it as text_config.

#include <algorithm>
#include <array>

#include "engine/models/architecture.h"
#include "engine/models/decoder.h"
#include "engine/models/size_limits.h"
#include "engine/models/text_model.h"

namespace tandem {
namespace {

constexpr int kMaxHidden = 1 << 22;  // Keeps a row of all depths within an int.

void AllowForVisionTower(const ModelSource& source, const char* published, DecoderSpec& spec) {
  const TextModelNames names = FindTextModel(source.loader, published);
  spec.prefix = names.prefix;
  spec.head = names.head;
}

int ReadConvolutionTaps(const Config& config, std::string_view key) {
  return config.IntUpTo(key, kMaxConvolutionTaps, 4, /*min=*/2);
}

// For each layer, whether it has delta attention. The config has layer_types.
std::vector<bool> ReadDeltaLayers(const Config& config, int layers) {
  return config.Choices("layer_types", layers, "linear_attention", "full_attention");
}

// Its layers are yet to be filled in.
DecoderSpec HybridSpec(const Config& whole, double usual_epsilon) {
  const Config config = whole.Text();
  if (config.Bool("mlp_bias", false)) config.Refuse("mlp_bias", "biases are not supported");
  return {.vocab_size = config.Int("vocab_size"),
          .hidden = config.IntUpTo("hidden_size", kMaxHidden),
          .tied_embeddings =
              whole.Bool("tie_word_embeddings", config.Bool("tie_word_embeddings", false)),
          .norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", usual_epsilon)),
          .layers = std::vector<LayerSpec>(config.IntUpTo("num_hidden_layers", kMaxLayers))};
}

// As ReadDeltaLayers. Kimi's releases list the layers of each kind, counting from 1.
std::vector<bool> ReadKimiLists(const Config& linear, int layers) {
  const std::vector<int> full = linear.Ints("full_attn_layers", 1);
  const std::vector<int> delta = linear.Ints("kda_layers", 1);
  std::vector<bool> is_delta(layers);
  bool each_once = full.size() + delta.size() == layers;
  for (int i = 0; i < layers; ++i) {
    is_delta[i] = std::ranges::count(delta, i + 1) > 0;
    each_once &= is_delta[i] != (std::ranges::count(full, i + 1) > 0);
  }
  if (!each_once) {
    linear.Refuse(
        "kda_layers",
        absl::StrCat("with full_attn_layers it must list each layer from 1 to ", layers, " once"));
  }
  return is_delta;
}

// For each layer, whether it has experts.
std::vector<bool> ReadKimiRoutedLayers(const Config& config, int layers) {
  if (config.Int("moe_layer_freq", 1) != 1) config.Refuse("moe_layer_freq", "only 1 is supported");
  std::vector<bool> routes(std::min(layers, config.Int("first_k_dense_replace", 1, 0)), false);
  routes.resize(layers, true);
  if (!config.Has("mlp_layer_types")) return routes;
  return config.Choices("mlp_layer_types", layers, "sparse", "dense");
}

// The releases' linear_attn_config comes before the keys that transformers writes.
DeltaAttentionConfig ReadKimiDelta(const Config& config, const DecoderSpec& model) {
  const Config linear = config.Child("linear_attn_config");
  const int heads = linear.Has("num_heads") ? linear.IntUpTo("num_heads", kMaxHeads)
                                            : config.IntUpTo("linear_num_heads", kMaxHeads, 32);
  const int dim = linear.Has("head_dim") ? linear.IntUpTo("head_dim", kMaxDeltaHeadDim)
                                         : config.IntUpTo("linear_head_dim", kMaxDeltaHeadDim, 128);
  const int taps = linear.Has("short_conv_kernel_size")
                       ? ReadConvolutionTaps(linear, "short_conv_kernel_size")
                       : ReadConvolutionTaps(config, "linear_conv_kernel_dim");
  const auto lower_bound = static_cast<float>(linear.Number("gate_lower_bound", 0));
  if (linear.Has("gate_lower_bound") && lower_bound >= 0) {
    linear.Refuse("gate_lower_bound", "it must be below 0");
  }
  return {.family = DeltaFamily::kKimi,
          .hidden = model.hidden,
          .shape = {heads, heads, dim, dim, taps, /*decay_by_channel=*/true},
          .norm_epsilon = model.norm_epsilon,
          .lower_bound = lower_bound,
          .full_rank_gate = linear.Bool("use_full_rank_gate", false)};
}

LatentAttentionConfig ReadKimiAttention(const Config& config) {
  LatentAttentionConfig attention = LatentAttentionConfig::Read(config);
  attention.output_gate = config.Bool("mla_use_output_gate", false);
  if (!config.Bool("mla_use_nope", true)) {
    config.Refuse("mla_use_nope", "rotary positions are not supported in this family");
  }
  return attention;
}

DeltaAttentionConfig ReadQwenDelta(const Config& config, const DecoderSpec& model) {
  const DeltaShape shape = {
      .key_heads = config.IntUpTo("linear_num_key_heads", kMaxHeads, 16),
      .value_heads = config.IntUpTo("linear_num_value_heads", kMaxHeads, 32),
      .key_dim = config.IntUpTo("linear_key_head_dim", kMaxDeltaHeadDim, 128),
      .value_dim = config.IntUpTo("linear_value_head_dim", kMaxDeltaHeadDim, 128),
      .taps = ReadConvolutionTaps(config, "linear_conv_kernel_dim")};
  if (shape.value_heads % shape.key_heads != 0) {
    config.Refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  }
  return {.family = DeltaFamily::kQwen,
          .hidden = model.hidden,
          .shape = shape,
          .norm_epsilon = model.norm_epsilon};
}

AttentionConfig ReadQwenAttention(const Config& config, const DecoderSpec& model) {
  const AttentionShape shape = {.heads = config.IntUpTo("num_attention_heads", kMaxHeads),
                                .kv_heads = config.Int("num_key_value_heads"),
                                .head_dim = config.IntUpTo("head_dim", 4096, 256)};
  if (shape.heads % shape.kv_heads != 0) {
    config.Refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  if (shape.head_dim % 2 != 0) config.Refuse("head_dim", "it must be even");
  if (!config.Bool("attn_output_gate", true)) {
    config.Refuse("attn_output_gate", "only true is supported");
  }
  const bool bias = config.Bool("attention_bias", false);
  return {.hidden = model.hidden,
          .shape = shape,
          .qkv_bias = bias,
          .output_bias = bias,
          .head_norm_epsilon = model.norm_epsilon,
          .head_norm_offset = model.norm_offset,
          .output_gate = true};
}

DecoderSpec KimiSpec(const ModelSource& source) {
  const Config config = source.config.Text();
  DecoderSpec spec = HybridSpec(source.config, 1e-5);
  spec.context_length =
      config.Int(config.Spelling({"max_position_embeddings", "model_max_length"}));
  const int mlp_width = config.Int("intermediate_size");
  spec.block_layers = config.Int("attn_res_block_size", 0);
  if (spec.depths() > kMaxDepths) {
    config.Refuse("attn_res_block_size",
                  absl::StrCat("at most ", kMaxDepths - 1, " blocks are supported"));
  }
  const DeltaAttentionConfig delta = ReadKimiDelta(config, spec);
  const LatentAttentionConfig full = ReadKimiAttention(config);
  // Implementations' defaults for these differ, and a wrong guess would go unnoticed.
  for (const std::string_view key : {std::string_view("routed_scaling_factor"),
                                     config.Spelling({"num_shared_experts", "n_shared_experts"})}) {
    if (!config.Has(key)) config.Refuse(key, "it must be given");
  }
  const ExpertsConfig experts = ExpertsConfig::Read(config, {});
  const MlpConfig mlp = {
      .hidden = spec.hidden, .width = mlp_width, .activation = experts.activation};
  AllowForVisionTower(source, kOlderTextPrefix, spec);

  const int count = spec.layers.size();
  const std::vector<bool> is_delta = config.Has("layer_types")
                                         ? ReadDeltaLayers(config, count)
                                         : ReadKimiLists(config.Child("linear_attn_config"), count);
  const std::vector<bool> routes = ReadKimiRoutedLayers(config, count);
  for (int index = 0; index < count; ++index) {
    LayerSpec& layer = spec.layers[index];
    layer = {full, mlp};
    if (is_delta[index]) layer.attention = delta;
    if (routes[index]) layer.mlp = experts;
    // The releases use both names, and transformers saves every layer under one or the other.
    const std::string name = absl::StrCat(spec.prefix, "layers.", index, ".");
    const std::string plain = name + "mlp";
    const std::string sparse = name + "block_sparse_moe";
    const std::string found = routes[index] ? source.loader.Spelling({sparse, plain})
                                            : source.loader.Spelling({plain, sparse});
    layer.mlp_module = found.substr(name.size());
  }
  return spec;
}

// Its layers have no MLPs yet.
DecoderSpec Qwen35AttentionSpec(const ModelSource& source) {
  const Config config = source.config.Text();
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    const std::string function = config.String(key, "silu");
    if (function != "silu" && function != "swish") config.Refuse(key, "only silu is supported");
  }
  DecoderSpec spec = HybridSpec(source.config, 1e-6);
  spec.norm_offset = 1;
  const DeltaAttentionConfig delta = ReadQwenDelta(config, spec);
  const AttentionConfig full = ReadQwenAttention(config, spec);
  spec.rotary.emplace(config, full.shape.head_dim, /*partial_factor=*/0.25);
  spec.context_length = spec.rotary->context_length();
  AllowForVisionTower(source, kNewerTextPrefix, spec);

  const int count = spec.layers.size();
  const int period = config.Int("full_attention_interval", 4);
  std::vector<bool> is_delta(count);
  for (int index = 0; index < count; ++index) is_delta[index] = (index + 1) % period != 0;
  if (config.Has("layer_types")) is_delta = ReadDeltaLayers(config, count);
  for (int index = 0; index < count; ++index) {
    spec.layers[index] = is_delta[index]
                             ? LayerSpec{.attention = delta, .attention_module = "linear_attn"}
                             : LayerSpec{.attention = full};
  }
  return spec;
}

DecoderSpec Qwen35Spec(const ModelSource& source) {
  DecoderSpec spec = Qwen35AttentionSpec(source);
  const MlpConfig mlp = {spec.hidden, source.config.Text().Int("intermediate_size")};
  for (LayerSpec& layer : spec.layers) layer.mlp = mlp;
  return spec;
}

ExpertsConfig ReadQwenExperts(const Config& config) {
  if (!config.Has("shared_expert_intermediate_size")) {
    config.Refuse("shared_expert_intermediate_size", "it must be given");
  }
  return ExpertsConfig::Read(config, {.score = ExpertScore::kSoftmax, .selection_bias = false});
}

DecoderSpec Qwen35MoeSpec(const ModelSource& source) {
  const Config config = source.config.Text();
  DecoderSpec spec = Qwen35AttentionSpec(source);
  if (!config.Ints("mlp_only_layers").empty()) {
    config.Refuse("mlp_only_layers", "every layer must have experts");
  }
  const ExpertsConfig experts = ReadQwenExperts(config);
  for (LayerSpec& layer : spec.layers) layer.mlp = experts;
  return spec;
}

DecoderSpec Qwen3NextSpec(const ModelSource& source) {
  const Config& config = source.config;
  DecoderSpec spec = Qwen35Spec(source);
  spec.prefix = "model.";
  const ExpertsConfig experts = ReadQwenExperts(config);
  const std::vector<bool> routes = ReadQwenRoutedLayers(config, spec.layers.size());
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    LayerSpec& layer = spec.layers[index];
    if (routes[index]) layer.mlp = experts;
    if (auto* delta = std::get_if<DeltaAttentionConfig>(&layer.attention)) {
      delta->grouped_projections = true;
    }
  }
  return spec;
}

constexpr std::array kDeltaArchitectures = {
    Architecture{"KimiLinearForCausalLM", "kimi_linear", LoadFamily<KimiSpec>},
    Architecture{"KimiK3ForConditionalGeneration", "kimi_k3", LoadFamily<KimiSpec>},
    Architecture{"Qwen3NextForCausalLM", "qwen3_next", LoadFamily<Qwen3NextSpec>},
    Architecture{"Qwen3_5ForCausalLM", "qwen3_5_text", LoadFamily<Qwen35Spec>},
    Architecture{"Qwen3_5ForConditionalGeneration", "qwen3_5", LoadFamily<Qwen35Spec>},
    Architecture{"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", LoadFamily<Qwen35MoeSpec>},
    Architecture{"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", LoadFamily<Qwen35MoeSpec>},
};

}  // namespace

std::span<const Architecture> DeltaArchitectures() { return kDeltaArchitectures; }

}  // namespace tandem
