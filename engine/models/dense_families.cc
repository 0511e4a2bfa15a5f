// The families with grouped-query attention and a plain MLP in every layer: Llama, SmolLM3,
// Mistral, Qwen2, Qwen3, Qwen3-VL and Phi-3.

#include "engine/models/dense_families.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "engine/models/architecture.h"
#include "engine/models/decoder.h"
#include "engine/models/dense_spec.h"
#include "engine/models/text_model.h"

namespace tandem {
namespace {

constexpr int kUsualWindow = 4096;

void AddQwenWindows(const Config& config, DecoderSpec& spec) {
  if (!config.Bool("use_sliding_window", false)) return;
  AddWindows(config, config.Int("max_window_layers", 28, 0), kUsualWindow, spec);
}

DenseTraits LlamaTraits(const Config& config) {
  const bool bias = config.Bool("attention_bias", false);
  return {.qkv_bias = bias, .output_bias = bias, .mlp_bias = config.Bool("mlp_bias", false)};
}

DecoderSpec LlamaSpec(const ModelSource& source) {
  return DenseSpec(source.config, LlamaTraits(source.config));
}

// Llama, with some layers that do without positions.
DecoderSpec SmolLm3Spec(const ModelSource& source) {
  const Config& config = source.config;
  DenseTraits traits = LlamaTraits(config);
  traits.tied_embeddings = true;
  traits.rotary.theta = 2e6;
  DecoderSpec spec = DenseSpec(config, traits);

  const int count = spec.layers.size();
  const int period = config.Int("no_rope_layer_interval", 4);
  const std::vector<int> listed = config.Ints("no_rope_layers");  // A layer with a 1 has RoPE.
  if (!listed.empty() && std::ssize(listed) < count) {
    config.Refuse("no_rope_layers", absl::StrCat("each of the ", count, " layers needs an item"));
    return spec;
  }
  std::vector<bool> unrotated(count);
  for (int index = 0; index < count; ++index) {
    unrotated[index] = listed.empty() ? (index + 1) % period == 0 : listed[index] == 0;
    AttentionOf(spec.layers[index]).rotates = !unrotated[index];
  }
  if (config.Bool("use_sliding_window", false))
    AddWindows(config, unrotated, /*usual_window=*/0, spec);
  return spec;
}

DecoderSpec MistralText(const Config& config) {
  DecoderSpec spec = DenseSpec(config, {});
  AddWindows(config, /*first=*/0, kUsualWindow, spec);
  return spec;
}

DecoderSpec Ministral3Text(const Config& config) {
  DecoderSpec spec = DenseSpec(config, {.head_dim = 128, .norm_epsilon = 1e-5});
  AddWindows(config, /*first=*/0, /*usual_window=*/0, spec);
  const Config rope = Rotary::ParametersIn(config);
  const QueryGrowth growth = {.rate = static_cast<float>(rope.Number("llama_4_scaling_beta")),
                              .period = rope.Int("original_max_position_embeddings")};
  for (LayerSpec& layer : spec.layers) AttentionOf(layer).query_growth = growth;
  return spec;
}

DecoderSpec MistralSpec(const ModelSource& source) { return MistralText(source.config); }
DecoderSpec Ministral3Spec(const ModelSource& source) { return Ministral3Text(source.config); }

DecoderSpec Mistral3Spec(const ModelSource& source) {
  const Config text = source.config.Text();
  const std::string type = text.String("model_type", "mistral");
  if (type != "mistral" && type != "ministral" && type != "ministral3") {
    text.Refuse("model_type", "mistral, ministral and ministral3 are supported");
  }
  DecoderSpec spec = type == "ministral3" ? Ministral3Text(text) : MistralText(text);
  PlaceTextModel(source, kOlderTextPrefix, spec);
  return spec;
}

DecoderSpec Qwen2Spec(const ModelSource& source) {
  DecoderSpec spec = DenseSpec(source.config, {.qkv_bias = true});
  AddQwenWindows(source.config, spec);
  return spec;
}

// In text, the three kinds of position of its multimodal RoPE are equal, which leaves plain RoPE.
DecoderSpec Qwen3VlSpec(const ModelSource& source) {
  DenseTraits traits = Qwen3Traits(source.config.Text());
  traits.head_dim = 128;
  traits.rotary.theta = 5e5;
  DecoderSpec spec = DenseSpec(source.config.Text(), traits);
  PlaceTextModel(source, kNewerTextPrefix, spec);
  return spec;
}

// Phi-4 and Phi-4-mini have this architecture too.
DecoderSpec Phi3Spec(const ModelSource& source) {
  DecoderSpec spec =
      DenseSpec(source.config, {.norm_epsilon = 1e-5,
                                .partial_rotary_factor = 1,
                                .rotary = {.served_context = source.served_context}});
  for (LayerSpec& layer : spec.layers) {
    AttentionOf(layer).fused_qkv = true;
    std::get<MlpConfig>(layer.mlp).fused = true;
  }
  // Releases without a window give one that is longer than their context.
  if (source.config.Int("sliding_window", spec.context_length) < spec.context_length) {
    AddWindows(source.config, /*first=*/0, /*usual_window=*/0, spec);
  }
  return spec;
}

constexpr std::array kDenseArchitectures = {
    Architecture{"LlamaForCausalLM", "llama", LoadFamily<LlamaSpec>},
    Architecture{"SmolLM3ForCausalLM", "smollm3", LoadFamily<SmolLm3Spec>},
    Architecture{"MistralForCausalLM", "mistral", LoadFamily<MistralSpec>},
    Architecture{"MinistralForCausalLM", "ministral", LoadFamily<MistralSpec>},
    Architecture{"Ministral3ForCausalLM", "ministral3", LoadFamily<Ministral3Spec>},
    Architecture{"Mistral3ForConditionalGeneration", "mistral3", LoadFamily<Mistral3Spec>},
    Architecture{"Qwen2ForCausalLM", "qwen2", LoadFamily<Qwen2Spec>},
    Architecture{"Qwen3ForCausalLM", "qwen3", LoadFamily<Qwen3Spec>},
    Architecture{"Qwen3VLForConditionalGeneration", "qwen3_vl", LoadFamily<Qwen3VlSpec>},
    Architecture{"Phi3ForCausalLM", "phi3", LoadFamily<Phi3Spec>},
};

}  // namespace

DenseTraits Qwen3Traits(const Config& config) {
  const bool bias = config.Bool("attention_bias", false);
  return {.qkv_bias = bias, .output_bias = bias, .head_norms = true};
}

DecoderSpec Qwen3Spec(const ModelSource& source) {
  DenseTraits traits = Qwen3Traits(source.config);
  traits.head_dim = 128;
  DecoderSpec spec = DenseSpec(source.config, traits);
  AddQwenWindows(source.config, spec);
  return spec;
}

std::span<const Architecture> DenseArchitectures() { return kDenseArchitectures; }

}  // namespace tandem
