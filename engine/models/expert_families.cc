// The families with grouped-query attention and a mixture of experts: Qwen3-MoE, Qwen3-VL-MoE,
// Mixtral, GLM-4.5 to 4.7, MiniMax M2 and gpt-oss.

#include <algorithm>
#include <array>

#include "engine/models/architecture.h"
#include "engine/models/decoder.h"
#include "engine/models/dense_families.h"
#include "engine/models/text_model.h"

namespace tandem {
namespace {

// Softmax scores, with the chosen ones divided by their sum.
constexpr ExpertsConfig::Defaults kPlainRouting = {
    .score = ExpertScore::kSoftmax, .selection_bias = false, .width_key = "intermediate_size"};

void AddQwenExperts(const Config& config, bool normalize, DecoderSpec& spec) {
  ExpertsConfig experts = ExpertsConfig::Read(
      config, {.score = ExpertScore::kSoftmax, .normalize = normalize, .selection_bias = false});
  // Some releases keep this key of Qwen2's, but have no shared expert.
  experts.shared_width = 0;
  experts.shared_gate = false;
  const std::vector<bool> routes = ReadQwenRoutedLayers(config, spec.layers.size());
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    if (routes[index]) spec.layers[index].mlp = experts;
  }
}

DecoderSpec Qwen3MoeSpec(const ModelSource& source) {
  const Config& config = source.config;
  DecoderSpec spec = DenseSpec(config, Qwen3Traits(config));
  if (config.Bool("use_sliding_window", false))
    AddWindows(config, /*first=*/0, /*usual_window=*/4096, spec);
  AddQwenExperts(config, /*normalize=*/false, spec);
  return spec;
}

DecoderSpec Qwen3VlMoeSpec(const ModelSource& source) {
  const Config config = source.config.Text();
  if (!config.Bool("norm_topk_prob", true))
    config.Refuse("norm_topk_prob", "only true is supported");
  DenseTraits traits = Qwen3Traits(config);
  traits.rotary.theta = 5e5;
  DecoderSpec spec = DenseSpec(config, traits);
  AddQwenExperts(config, /*normalize=*/true, spec);
  PlaceTextModel(source, kNewerTextPrefix, spec);
  return spec;
}

// Gives every layer the experts, in Mixtral's module or in the one that transformers may save.
void AddSparseBlocks(const ModelSource& source, const ExpertsConfig& experts, DecoderSpec& spec) {
  const std::string first = spec.prefix + "layers.0.";
  const std::string module = source.loader.Spelling({first + "block_sparse_moe", first + "mlp"});
  for (LayerSpec& layer : spec.layers) {
    layer.mlp = experts;
    layer.mlp_module = module.substr(first.size());
  }
}

DecoderSpec MixtralSpec(const ModelSource& source) {
  const Config& config = source.config;
  DecoderSpec spec = DenseSpec(config, {.norm_epsilon = 1e-5, .rotary = {.theta = 1e6}});
  AddWindows(config, /*first=*/0, /*usual_window=*/0, spec);
  AddSparseBlocks(source, ExpertsConfig::Read(config, kPlainRouting), spec);
  return spec;
}

DecoderSpec MiniMaxM2Spec(const ModelSource& source) {
  const Config& config = source.config;
  if (config.String("qk_norm_type", "per_layer") != "per_layer") {
    config.Refuse("qk_norm_type", "only per_layer is supported");
  }
  if (config.Int("shared_intermediate_size", 0, 0) != 0) {
    config.Refuse("shared_intermediate_size", "a shared expert is not supported");
  }
  // The releases give the part of a head that turns as a number of values. The half keeps the
  // product with head_dim from rounding down.
  const int head_dim = config.Int("head_dim", 128);
  const int turning = config.IntUpTo("rotary_dim", head_dim, head_dim);
  DecoderSpec spec =
      DenseSpec(config, {.head_dim = head_dim,
                         .head_norms = config.Bool("use_qk_norm", true),
                         .partial_rotary_factor = std::min(1.0, (turning + 0.5) / head_dim),
                         .rotary = {.theta = 5e6}});
  for (LayerSpec& layer : spec.layers) {
    AttentionOf(layer).norms_span_heads = AttentionOf(layer).head_norm_epsilon.has_value();
  }
  const ExpertsConfig::Defaults routing = {.selection_bias = config.Bool("use_routing_bias", true),
                                           .width_key = "intermediate_size"};
  AddSparseBlocks(source, ExpertsConfig::Read(config, routing), spec);
  return spec;
}

DecoderSpec Glm4MoeSpec(const ModelSource& source) {
  const Config& config = source.config;
  DecoderSpec spec = DenseSpec(config, {.qkv_bias = config.Bool("attention_bias", false),
                                        .head_norms = config.Bool("use_qk_norm", false),
                                        .norm_epsilon = 1e-5,
                                        .partial_rotary_factor = 0.5});
  ExpertsConfig experts = ExpertsConfig::Read(config, {});
  if (!config.Has("n_shared_experts")) experts.shared_width = experts.width;
  const int first_routed = config.Int("first_k_dense_replace", 1, 0);
  for (int index = first_routed; index < std::ssize(spec.layers); ++index)
    spec.layers[index].mlp = experts;
  return spec;
}

DecoderSpec GptOssSpec(const ModelSource& source) {
  const Config& config = source.config;
  if (!config.Has("rope_scaling") && !config.Has("rope_parameters")) {
    config.Refuse("rope_scaling", "it or rope_parameters must be given");
  }
  const bool bias = config.Bool("attention_bias", true);
  DecoderSpec spec = DenseSpec(config, {.head_dim = 64,
                                        .qkv_bias = bias,
                                        .output_bias = bias,
                                        .norm_epsilon = 1e-5,
                                        .rotary = {.theta = 150000}});
  ExpertsConfig experts = ExpertsConfig::Read(config, kPlainRouting);
  experts.router_module = "router";
  experts.interleaved_with_biases = true;
  experts.activation = {.limit = static_cast<float>(config.Positive("swiglu_limit", 7)),
                        .slope = 1.702F,
                        .value_offset = 1};
  std::vector<bool> every_other;
  for (LayerSpec& layer : spec.layers) {
    AttentionOf(layer).sinks = true;
    layer.mlp = experts;
    every_other.push_back(every_other.size() % 2 == 0);
  }
  AddWindows(config, every_other, /*usual_window=*/128, spec);
  return spec;
}

constexpr std::array kExpertArchitectures = {
    Architecture{"Qwen3MoeForCausalLM", "qwen3_moe", LoadFamily<Qwen3MoeSpec>},
    Architecture{"Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", LoadFamily<Qwen3VlMoeSpec>},
    Architecture{"MixtralForCausalLM", "mixtral", LoadFamily<MixtralSpec>},
    Architecture{"MiniMaxM2ForCausalLM", "minimax_m2", LoadFamily<MiniMaxM2Spec>},
    Architecture{"Glm4MoeForCausalLM", "glm4_moe", LoadFamily<Glm4MoeSpec>},
    Architecture{"GptOssForCausalLM", "gpt_oss", LoadFamily<GptOssSpec>},
};

}  // namespace

std::span<const Architecture> ExpertArchitectures() { return kExpertArchitectures; }

}  // namespace tandem
