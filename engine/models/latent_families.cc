// The families with multi-head latent attention (MLA) in every layer: GLM-4.7-Flash, GLM-5 to 5.2,
// DeepSeek V3 and V3.2, Kimi K2, and the text model of Kimi K2.5 to K2.7.

#include <algorithm>
#include <array>

#include "engine/models/architecture.h"
#include "engine/models/decoder.h"
#include "engine/models/size_limits.h"

namespace tandem {
namespace {

// What a family means by leaving a key out, or has no key for.
struct LatentTraits {
  bool sparse = false;  // An indexer selects the positions that a row attends to.
  bool indexer_pairs_adjacent = false;
  double norm_epsilon = 1e-6;
  int dense_layers = 3;  // They come before those with experts.
};

std::vector<bool> ReadIndexingLayers(const Config& config, int layers) {
  const char* key = config.Has("indexer_types") ? "indexer_types" : "index_topk_pattern";
  std::vector<bool> indexes(layers);
  if (config.IsString(key)) {
    indexes = config.Choices(key, layers, "F", "S");
  } else if (config.Has(key)) {
    indexes = config.Choices(key, layers, "full", "shared");
  } else {
    key = "index_skip_topk_offset";
    const int period = std::max(1, config.Int("index_topk_freq", 1, 0));
    const int offset = config.Int(key, 2, 0);
    for (int i = 0; i < layers; ++i) indexes[i] = std::max(i - offset + 1, 0) % period == 0;
  }
  if (!indexes[0]) config.Refuse(key, "the first layer has no selection to share");
  return indexes;
}

// `attention` is that of a layer that indexes, if any does.
std::vector<LayerSpec> ReadLatentLayers(const Config& config, const LatentTraits& traits,
                                        const LatentAttentionConfig& attention,
                                        const MlpConfig& mlp, const ExpertsConfig& experts) {
  const bool sparse = attention.indexer.has_value();
  const int count = config.IntUpTo("num_hidden_layers", kMaxLayers);
  const std::string type = sparse ? "deepseek_sparse_attention" : "full_attention";
  const std::vector<std::string> types = config.Strings("layer_types");
  if (std::ranges::count(types, type) != types.size()) {
    config.Refuse("layer_types", absl::StrCat("each layer must be ", type));
  }
  if (config.Int("moe_layer_freq", 1) != 1) config.Refuse("moe_layer_freq", "only 1 is supported");

  const int dense_layers = config.Int("first_k_dense_replace", traits.dense_layers, 0);
  std::vector<bool> routes(std::min(count, dense_layers), false);
  routes.resize(count, true);
  if (config.Has("mlp_layer_types")) {
    routes = config.Choices("mlp_layer_types", count, "sparse", "dense");
  }
  const std::vector<bool> indexes =
      sparse ? ReadIndexingLayers(config, count) : std::vector<bool>(count, false);
  std::vector<LayerSpec> layers(count, {attention, mlp});
  for (int i = 0; i < count; ++i) {
    if (!indexes[i]) std::get<LatentAttentionConfig>(layers[i].attention).indexer.reset();
    if (routes[i]) layers[i].mlp = experts;
  }
  return layers;
}

Pairing ReadPairing(const Config& config, const char* key, bool adjacent) {
  return config.Bool(key, adjacent) ? Pairing::kAdjacent : Pairing::kHalves;
}

IndexerConfig ReadIndexer(const Config& config, const LatentTraits& traits,
                          const LatentAttentionConfig& attention) {
  const IndexerConfig indexer = {
      .heads = config.Int("index_n_heads"),
      .head_dim = config.Int("index_head_dim"),
      .pairing = ReadPairing(config, "indexer_rope_interleave", traits.indexer_pairs_adjacent)};
  if (indexer.head_dim < attention.rope || indexer.head_dim > kMaxEntryWidth) {
    config.Refuse("index_head_dim",
                  absl::StrCat("it must be from qk_rope_head_dim to ", kMaxEntryWidth));
  }
  if (int64_t{indexer.heads} * indexer.head_dim > kMaxHeadColumns) {
    config.Refuse("index_n_heads", "that is too many for heads of this size");
  }
  if (attention.query_rank == 0) config.Refuse("q_lora_rank", "the indexer needs a query latent");
  return indexer;
}

DecoderSpec LatentSpec(const Config& config, const LatentTraits& traits) {
  LatentAttentionConfig attention = LatentAttentionConfig::Read(config);
  if (!config.status().ok()) return {};
  const Rotary rotary(config, attention.rope);
  attention.softmax_gain = rotary.softmax_gain();
  attention.pairing = ReadPairing(config, "rope_interleave", true);
  if (traits.sparse) attention.indexer = ReadIndexer(config, traits, attention);
  if (config.Bool("mlp_bias", false)) config.Refuse("mlp_bias", "biases are not supported");
  // The families' defaults for these differ, and a wrong guess would go unnoticed.
  for (const char* key : {"n_group", "topk_group", "routed_scaling_factor", "n_shared_experts"}) {
    if (!config.Has(key)) config.Refuse(key, "it must be given");
  }

  DecoderSpec spec = {
      .vocab_size = config.Int("vocab_size"),
      .context_length = rotary.context_length(),
      .hidden = attention.hidden,
      .tied_embeddings = config.Bool("tie_word_embeddings", false),
      .norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", traits.norm_epsilon)),
      .selected = traits.sparse ? std::min(config.Int("index_topk"), rotary.context_length()) : 0,
      .rotary = rotary};
  const ExpertsConfig experts = ExpertsConfig::Read(config, {});
  const MlpConfig mlp = {.hidden = spec.hidden,
                         .width = config.Int("intermediate_size"),
                         .activation = experts.activation};
  spec.layers = ReadLatentLayers(config, traits, attention, mlp, experts);
  return spec;
}

DecoderSpec DeepSeekV3Spec(const ModelSource& source) { return LatentSpec(source.config, {}); }

DecoderSpec DeepSeekV32Spec(const ModelSource& source) {
  return LatentSpec(source.config, {.sparse = true});
}

DecoderSpec GlmSpec(const ModelSource& source) {
  return LatentSpec(source.config,
                    {.sparse = true, .indexer_pairs_adjacent = true, .norm_epsilon = 1e-5});
}

DecoderSpec GlmFlashSpec(const ModelSource& source) {
  return LatentSpec(source.config, {.norm_epsilon = 1e-5, .dense_layers = 1});
}

// A Kimi K2 beside a vision tower.
DecoderSpec KimiK25Spec(const ModelSource& source) {
  const Config text = source.config.Text();
  const std::string type = text.String("model_type", "deepseek_v3");
  if (type != "deepseek_v3" && type != "kimi_k2") {
    text.Refuse("model_type", "deepseek_v3 and kimi_k2 are supported");
  }
  DecoderSpec spec = LatentSpec(text, {});
  spec.tied_embeddings = source.config.Bool("tie_word_embeddings", spec.tied_embeddings);
  if (source.loader.Has("language_model")) {  // As published.
    spec.prefix = "language_model.model.";
    spec.head = "language_model.lm_head";
    // transformers 5.17 renames these as it renames the vision tower's, when it saves.
    if (!source.loader.Has(spec.prefix + "layers") && source.loader.Has(spec.prefix + "blocks")) {
      spec.layers_module = "blocks";
    }
  } else {
    spec.prefix = "model.language_model.";
  }
  return spec;
}

constexpr std::array kLatentArchitectures = {
    Architecture{"GlmMoeDsaForCausalLM", "glm_moe_dsa", LoadFamily<GlmSpec>},
    Architecture{"Glm4MoeLiteForCausalLM", "glm4_moe_lite", LoadFamily<GlmFlashSpec>},
    Architecture{"DeepseekV32ForCausalLM", "deepseek_v32", LoadFamily<DeepSeekV32Spec>},
    Architecture{"DeepseekV3ForCausalLM", "deepseek_v3", LoadFamily<DeepSeekV3Spec>},
    Architecture{"DeepseekV3ForCausalLM", "kimi_k2", LoadFamily<DeepSeekV3Spec>},
    Architecture{"KimiK25ForConditionalGeneration", "kimi_k25", LoadFamily<KimiK25Spec>},
    Architecture{"Kimi_K25ForConditionalGeneration", "kimi_k25", LoadFamily<KimiK25Spec>},
};

}  // namespace

std::span<const Architecture> LatentArchitectures() { return kLatentArchitectures; }

}  // namespace tandem
