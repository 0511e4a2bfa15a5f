#include "engine/models/delta_config.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "engine/models/size_limits.h"

namespace tandem {
namespace {

constexpr int kMaxHidden = 1 << 22;  // Keeps a row of all depths within an int.

using Layers = std::vector<DeltaConfig::Layer>;

int ReadTaps(const Config& config, std::string_view key) {
  return config.IntUpTo(key, kMaxConvolutionTaps, 4, /*min=*/2);
}

// If the list `key` is there, sets each layer's `choice` to whether its item is `yes`.
void ReadChoices(const Config& config, const char* key, const char* yes, const char* no,
                 bool DeltaConfig::Layer::* choice, Layers& layers) {
  if (!config.Has(key)) return;
  const std::vector<bool> choices = config.Choices(key, layers.size(), yes, no);
  for (size_t i = 0; i < layers.size(); ++i) layers[i].*choice = choices[i];
}

void ReadLayerTypes(const Config& config, Layers& layers) {
  ReadChoices(config, "layer_types", "linear_attention", "full_attention",
              &DeltaConfig::Layer::recurs, layers);
}

DeltaConfig ReadCommon(const Config& whole, double usual_epsilon) {
  const Config config = whole.Text();
  if (config.Bool("mlp_bias", false)) config.Refuse("mlp_bias", "biases are not supported");
  return {.vocab_size = config.Int("vocab_size"),
          .hidden = config.IntUpTo("hidden_size", kMaxHidden),
          .tied_embeddings =
              whole.Bool("tie_word_embeddings", config.Bool("tie_word_embeddings", false)),
          .norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", usual_epsilon)),
          .layers = Layers(config.IntUpTo("num_hidden_layers", kMaxLayers))};
}

// The releases list the layers of each kind, counting from 1.
void ReadKimiLists(const Config& linear, Layers& layers) {
  const std::vector<int> full = linear.Ints("full_attn_layers", 1);
  const std::vector<int> delta = linear.Ints("kda_layers", 1);
  bool each_once = full.size() + delta.size() == layers.size();
  for (int i = 0; i < layers.size(); ++i) {
    layers[i].recurs = std::ranges::count(delta, i + 1) > 0;
    each_once &= layers[i].recurs != (std::ranges::count(full, i + 1) > 0);
  }
  if (each_once) return;
  linear.Refuse("kda_layers",
                absl::StrCat("with full_attn_layers it must list each layer from 1 to ",
                             layers.size(), " once"));
}

void ReadKimiLayers(const Config& config, Layers& layers) {
  if (!config.Has("layer_types")) ReadKimiLists(config.Child("linear_attn_config"), layers);
  ReadLayerTypes(config, layers);
  if (config.Int("moe_layer_freq", 1) != 1) config.Refuse("moe_layer_freq", "only 1 is supported");
  const int dense = config.Int("first_k_dense_replace", 1, 0);
  for (int i = 0; i < layers.size(); ++i) layers[i].routes = i >= dense;
  ReadChoices(config, "mlp_layer_types", "sparse", "dense", &DeltaConfig::Layer::routes, layers);
}

// The releases' linear_attn_config comes before the keys that transformers writes.
DeltaAttentionConfig ReadKimiDelta(const Config& config, const DeltaConfig& model) {
  const Config linear = config.Child("linear_attn_config");
  const int heads = linear.Has("num_heads") ? linear.IntUpTo("num_heads", kMaxHeads)
                                            : config.IntUpTo("linear_num_heads", kMaxHeads, 32);
  const int dim = linear.Has("head_dim") ? linear.IntUpTo("head_dim", kMaxDeltaHeadDim)
                                         : config.IntUpTo("linear_head_dim", kMaxDeltaHeadDim, 128);
  const int taps = linear.Has("short_conv_kernel_size")
                       ? ReadTaps(linear, "short_conv_kernel_size")
                       : ReadTaps(config, "linear_conv_kernel_dim");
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

DeltaAttentionConfig ReadQwenDelta(const Config& config, const DeltaConfig& model) {
  const DeltaShape shape = {
      .key_heads = config.IntUpTo("linear_num_key_heads", kMaxHeads, 16),
      .value_heads = config.IntUpTo("linear_num_value_heads", kMaxHeads, 32),
      .key_dim = config.IntUpTo("linear_key_head_dim", kMaxDeltaHeadDim, 128),
      .value_dim = config.IntUpTo("linear_value_head_dim", kMaxDeltaHeadDim, 128),
      .taps = ReadTaps(config, "linear_conv_kernel_dim")};
  if (shape.value_heads % shape.key_heads != 0) {
    config.Refuse("linear_num_key_heads", "it must divide linear_num_value_heads");
  }
  return {.family = DeltaFamily::kQwen,
          .hidden = model.hidden,
          .shape = shape,
          .norm_epsilon = model.norm_epsilon};
}

AttentionConfig ReadQwenAttention(const Config& config, const DeltaConfig& model) {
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

DeltaConfig ReadQwenLessMlps(const Config& whole) {
  const Config config = whole.Text();
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    const std::string function = config.String(key, "silu");
    if (function != "silu" && function != "swish") config.Refuse(key, "only silu is supported");
  }
  DeltaConfig model = ReadCommon(whole, 1e-6);
  model.norm_offset = 1;
  model.delta = ReadQwenDelta(config, model);
  const AttentionConfig attention = ReadQwenAttention(config, model);
  model.full = attention;
  model.rotary.emplace(config, attention.shape.head_dim, /*partial_factor=*/0.25);
  model.context_length = model.rotary->context_length();
  const int period = config.Int("full_attention_interval", 4);
  for (int i = 0; i < model.layers.size(); ++i) model.layers[i].recurs = (i + 1) % period != 0;
  ReadLayerTypes(config, model.layers);
  return model;
}

}  // namespace

absl::StatusOr<DeltaConfig> DeltaConfig::ReadKimi(const Config& whole) {
  const Config config = whole.Text();
  DeltaConfig model = ReadCommon(whole, 1e-5);
  model.context_length =
      config.Int(config.Spelling({"max_position_embeddings", "model_max_length"}));
  model.mlp_width = config.Int("intermediate_size");
  model.block_layers = config.Int("attn_res_block_size", 0);
  if (model.depths() > kMaxDepths) {
    config.Refuse("attn_res_block_size",
                  absl::StrCat("at most ", kMaxDepths - 1, " blocks are supported"));
  }
  model.delta = ReadKimiDelta(config, model);
  model.full = ReadKimiAttention(config);
  // Implementations' defaults for these differ, and a wrong guess would go unnoticed.
  for (const std::string_view key : {std::string_view("routed_scaling_factor"),
                                     config.Spelling({"num_shared_experts", "n_shared_experts"})}) {
    if (!config.Has(key)) config.Refuse(key, "it must be given");
  }
  model.experts = ExpertsConfig::Read(config, {});
  ReadKimiLayers(config, model.layers);
  RETURN_IF_ERROR(config.status());
  return model;
}

absl::StatusOr<DeltaConfig> DeltaConfig::ReadQwen(const Config& whole) {
  DeltaConfig model = ReadQwenLessMlps(whole);
  model.mlp_width = whole.Text().Int("intermediate_size");
  RETURN_IF_ERROR(whole.status());
  return model;
}

absl::StatusOr<DeltaConfig> DeltaConfig::ReadQwenMoe(const Config& whole) {
  const Config config = whole.Text();
  DeltaConfig model = ReadQwenLessMlps(whole);
  if (!config.Ints("mlp_only_layers").empty()) {
    config.Refuse("mlp_only_layers", "every layer must have experts");
  }
  if (!config.Has("shared_expert_intermediate_size")) {
    config.Refuse("shared_expert_intermediate_size", "it must be given");
  }
  model.experts =
      ExpertsConfig::Read(config, {.score = ExpertScore::kSoftmax, .selection_bias = false});
  for (Layer& layer : model.layers) layer.routes = true;
  RETURN_IF_ERROR(config.status());
  return model;
}

}  // namespace tandem
