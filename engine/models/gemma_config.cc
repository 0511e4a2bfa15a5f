#include "engine/models/gemma_config.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "engine/models/dense_spec.h"
#include "engine/models/size_limits.h"

namespace tandem {
namespace {

// Published configs leave out what equals transformers' defaults, so nearly every key has one.
constexpr int kGemmaContext = 131072;
constexpr int kMaxGemmaHeadDim = 4096;
constexpr int kMaxLayerInputWidth = 4096;

// A layer without a window, with what both generations have.
GemmaLayerConfig ReadGemmaLayer(const Config& config) {
  if (config.String("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh") {
    config.Refuse("hidden_activation", "only gelu_pytorch_tanh is supported");
  }
  if (config.Has("attn_logit_softcapping")) {
    config.Refuse("attn_logit_softcapping", "only null is supported");
  }
  const int hidden = config.Int("hidden_size", 2304);
  const auto epsilon = static_cast<float>(config.Positive("rms_norm_eps", 1e-6));
  const bool bias = config.Bool("attention_bias", false);
  const AttentionShape shape = {.heads = config.IntUpTo("num_attention_heads", kMaxHeads, 8),
                                .kv_heads = config.Int("num_key_value_heads", 4),
                                .head_dim = config.IntUpTo("head_dim", kMaxGemmaHeadDim, 256)};
  CheckHeads(config, shape);
  return {.attention = {.hidden = hidden,
                        .shape = shape,
                        .qkv_bias = bias,
                        .output_bias = bias,
                        .head_norm_epsilon = epsilon},
          .mlp = {.hidden = hidden,
                  .width = config.Int("intermediate_size", 9216),
                  .activation = kGelu},
          .norm_epsilon = epsilon};
}

// Which layers slide. Unless the config lists them, all do but the last of each `period`.
std::vector<bool> ReadGemmaSlidingLayers(const Config& config, int usual_layers, int period) {
  std::vector<bool> slides(config.IntUpTo("num_hidden_layers", kMaxLayers, usual_layers));
  for (size_t index = 0; index < slides.size(); ++index) slides[index] = (index + 1) % period != 0;
  return ReadSlidingLayers(config, slides);
}

// All but the layers.
GemmaConfig ReadGemmaEnds(const ModelSource& source, int usual_vocabulary, const char* prefix,
                          Rotary sliding_rotary, Rotary full_rotary) {
  const Config text = source.config.Text();
  const bool tied_text = text.Bool("tie_word_embeddings", true);
  return {
      .vocab_size = text.Int("vocab_size", usual_vocabulary),
      .hidden = text.Int("hidden_size", 2304),
      .tied_embeddings = source.config.Bool("tie_word_embeddings", tied_text),
      .logit_bound = static_cast<float>(text.Positive("final_logit_softcapping", 0)),
      .names = FindTextModel(source.loader, source.config.Has("text_config") ? prefix : "model."),
      .sliding_rotary = std::move(sliding_rotary),
      .full_rotary = std::move(full_rotary)};
}

// What transformers saves for one layer. Its keys are padded with zeros to one length.
Config OverridesOfLayer(const Config& config, int index) {
  const Config overrides = config.Child("per_layer_config");
  std::string key = absl::StrCat(index);
  while (!overrides.Has(key) && key.size() < 4) key.insert(0, "0");
  return overrides.Child(key);
}

// Gemma 4's layers without a window have wider heads, and may have fewer for keys.
AttentionShape ReadGemma4Heads(const Config& config, int index, bool slides, AttentionShape shape) {
  if (config.Has("per_layer_config")) {
    const Config own = OverridesOfLayer(config, index);
    for (const char* key : {"num_attention_heads", "intermediate_size", "sliding_window"}) {
      if (own.Has(key))
        own.Refuse(key, "only head_dim and num_key_value_heads may differ by layer");
    }
    shape.head_dim = own.IntUpTo("head_dim", kMaxGemmaHeadDim, shape.head_dim);
    shape.kv_heads = own.Int("num_key_value_heads", shape.kv_heads);
  } else if (!slides) {
    shape.head_dim = config.IntUpTo("global_head_dim", kMaxGemmaHeadDim, 512);
    if (config.Bool("attention_k_eq_v", false)) {
      shape.kv_heads = config.Int("num_global_key_value_heads", shape.kv_heads);
    }
  }
  CheckHeads(config, shape);
  return shape;
}

// What all of Gemma 4's layers have.
GemmaLayerConfig ReadGemma4Layer(const Config& config, bool unified) {
  GemmaLayerConfig layer = ReadGemmaLayer(config);
  layer.attention.value_norm = true;
  layer.attention.score_scale = 1;
  layer.has_scalar = true;
  layer.input_width =
      config.IntUpTo("hidden_size_per_layer_input", kMaxLayerInputWidth, unified ? 0 : 256, 0);
  if (config.Bool("enable_moe_block", false)) {
    const std::string_view width =
        config.Spelling({"moe_intermediate_size", "expert_intermediate_size"});
    layer.experts = ExpertsConfig::Read(
        config, {.score = ExpertScore::kSoftmax, .selection_bias = false, .width_key = width});
    layer.experts->activation = kGelu;
    layer.experts->router_module = "router.proj";
    layer.experts->expert_scales = "router.per_expert_scale";
  }
  return layer;
}

// The heads that all layers of one type must have, since they share a rotation and may share keys.
AttentionShape HeadsOfType(const Config& config, const std::vector<GemmaLayerConfig>& layers,
                           bool sliding) {
  std::optional<AttentionShape> first;
  for (const GemmaLayerConfig& layer : layers) {
    const AttentionShape& shape = layer.attention.shape;
    if ((shape.window > 0) != sliding) continue;
    if (!first) first = shape;
    if (shape.head_dim != first->head_dim || shape.kv_heads != first->kv_heads) {
      config.Refuse("per_layer_config", "all layers of one type must have the same heads");
    }
  }
  return first.value_or(layers.front().attention.shape);
}

int ReadFirstSharingLayer(const Config& config, const std::vector<bool>& slides) {
  const int count = slides.size();
  const int first = count - config.IntUpTo("num_kv_shared_layers", count - 1, 0, 0);
  for (int index = first; index < count; ++index) {
    if (std::count(slides.begin(), slides.begin() + first, slides[index]) > 0) continue;
    config.Refuse("num_kv_shared_layers",
                  absl::StrCat("no earlier layer has keys of the type of layer ", index));
  }
  return first;
}

}  // namespace

GemmaConfig GemmaConfig::ReadGemma3(const ModelSource& source) {
  const Config config = source.config.Text();
  if (config.Bool("use_bidirectional_attention", false)) {
    config.Refuse("use_bidirectional_attention", "only causal attention is supported");
  }
  GemmaLayerConfig layer = ReadGemmaLayer(config);
  layer.norm_offset = 1;
  layer.attention.head_norm_offset = 1;
  layer.attention.score_scale =
      static_cast<float>(1 / std::sqrt(config.Positive("query_pre_attn_scalar", 256)));

  const Config rope = config.Child("rope_parameters");
  const auto rotary = [&](const Config& parameters, const char* theta_key, double usual_theta) {
    const RotaryOptions options = {config.Positive(theta_key, usual_theta), kGemmaContext};
    return Rotary(config, parameters, options, layer.attention.shape.head_dim);
  };
  const Config full =
      config.Has("rope_scaling") ? config.Child("rope_scaling") : rope.Child("full_attention");
  if (rope.Has("rope_type"))
    rope.Refuse("rope_type", "Gemma has parameters for each type of layer");
  GemmaConfig gemma =
      ReadGemmaEnds(source, 262208, kOlderTextPrefix,
                    rotary(rope.Child("sliding_attention"), "rope_local_base_freq", 1e4),
                    rotary(full, "rope_theta", 1e6));

  const int window = config.Int("sliding_window", 4096);
  for (const bool slides :
       ReadGemmaSlidingLayers(config, 26, config.Int("sliding_window_pattern", 6))) {
    layer.attention.shape.window = slides ? window : 0;
    gemma.layers.push_back(layer);
  }
  gemma.first_sharing_layer = gemma.layers.size();
  return gemma;
}

GemmaConfig GemmaConfig::ReadGemma4(const ModelSource& source) {
  const Config config = source.config.Text();
  if (config.String("use_bidirectional_attention", "vision") != "vision") {
    config.Refuse("use_bidirectional_attention", "text must have causal attention");
  }
  const bool unified = config.String("model_type", "").starts_with("gemma4_unified");
  const GemmaLayerConfig common = ReadGemma4Layer(config, unified);
  std::vector<bool> slides = ReadGemmaSlidingLayers(config, 30, /*period=*/6);
  slides.back() = false;  // Whatever the list says, as in transformers.
  const int first_sharing = ReadFirstSharingLayer(config, slides);

  std::vector<GemmaLayerConfig> layers(slides.size(), common);
  for (int index = 0; index < std::ssize(layers); ++index) {
    AttentionConfig& attention = layers[index].attention;
    attention.shape = ReadGemma4Heads(config, index, slides[index], attention.shape);
    if (slides[index]) attention.shape.window = config.Int("sliding_window", unified ? 1024 : 512);
    attention.keys_are_values = !slides[index] && config.Bool("attention_k_eq_v", false);
    if (index >= first_sharing && config.Bool("use_double_wide_mlp", false))
      layers[index].mlp.width *= 2;
  }

  const auto rotary = [&](const char* type, bool sliding) {
    const Config rope = config.Child("rope_parameters");
    if (!rope.Has(type)) rope.Refuse(type, "it must be given");
    const RotaryOptions options = {.context_length = unified ? 2 * kGemmaContext : kGemmaContext,
                                   .proportional = true};
    return Rotary(config, rope.Child(type), options, HeadsOfType(config, layers, sliding).head_dim);
  };
  GemmaConfig gemma =
      ReadGemmaEnds(source, 262144, kNewerTextPrefix, rotary("sliding_attention", true),
                    rotary("full_attention", false));
  if (common.input_width > 0) {
    gemma.layer_inputs = {
        .vocab_size = config.Int("vocab_size_per_layer_input", 262144, gemma.vocab_size),
        .hidden = gemma.hidden,
        .layers = static_cast<int>(layers.size()),
        .width = common.input_width,
        .norm_epsilon = common.norm_epsilon};
  }
  gemma.layers = std::move(layers);
  gemma.first_sharing_layer = first_sharing;
  return gemma;
}

}  // namespace tandem
