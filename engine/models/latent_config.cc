#include "engine/models/latent_config.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "engine/models/size_limits.h"

namespace tandem {
namespace {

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

std::vector<LatentConfig::Layer> ReadLayers(const Config& config, bool sparse) {
  const int count = config.IntUpTo("num_hidden_layers", kMaxLayers);
  const std::string type = sparse ? "deepseek_sparse_attention" : "full_attention";
  const std::vector<std::string> types = config.Strings("layer_types");
  if (std::ranges::count(types, type) != types.size()) {
    config.Refuse("layer_types", absl::StrCat("each layer must be ", type));
  }
  if (config.Int("moe_layer_freq", 1) != 1) config.Refuse("moe_layer_freq", "only 1 is supported");

  std::vector<bool> routes(std::min(count, config.Int("first_k_dense_replace", 3, 0)), false);
  routes.resize(count, true);
  if (config.Has("mlp_layer_types")) {
    routes = config.Choices("mlp_layer_types", count, "sparse", "dense");
  }
  const std::vector<bool> indexes =
      sparse ? ReadIndexingLayers(config, count) : std::vector<bool>(count, false);
  std::vector<LatentConfig::Layer> layers(count);
  for (int i = 0; i < count; ++i) layers[i] = {indexes[i], routes[i]};
  return layers;
}

Pairing ReadPairing(const Config& config, const char* key, bool adjacent) {
  return config.Bool(key, adjacent) ? Pairing::kAdjacent : Pairing::kHalves;
}

IndexerConfig ReadIndexer(const Config& config, LatentFamily family,
                          const LatentAttentionConfig& attention) {
  const IndexerConfig indexer = {
      .heads = config.Int("index_n_heads"),
      .head_dim = config.Int("index_head_dim"),
      .pairing = ReadPairing(config, "indexer_rope_interleave", family == LatentFamily::kGlm)};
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

}  // namespace

absl::StatusOr<LatentConfig> LatentConfig::Read(const Config& config, LatentFamily family) {
  const bool sparse = family != LatentFamily::kDeepSeekV3;
  LatentAttentionConfig attention = LatentAttentionConfig::Read(config);
  RETURN_IF_ERROR(config.status());
  const Rotary rotary(config, attention.rope);
  attention.softmax_gain = rotary.softmax_gain();
  attention.pairing = ReadPairing(config, "rope_interleave", true);
  if (sparse) attention.indexer = ReadIndexer(config, family, attention);
  if (config.Bool("mlp_bias", false)) config.Refuse("mlp_bias", "biases are not supported");
  // The families' defaults for these differ, and a wrong guess would go unnoticed.
  for (const char* key : {"n_group", "topk_group", "routed_scaling_factor", "n_shared_experts"}) {
    if (!config.Has(key)) config.Refuse(key, "it must be given");
  }

  LatentConfig latent = {
      .vocab_size = config.Int("vocab_size"),
      .mlp_width = config.Int("intermediate_size"),
      .tied_embeddings = config.Bool("tie_word_embeddings", false),
      .norm_epsilon = static_cast<float>(
          config.Positive("rms_norm_eps", family == LatentFamily::kGlm ? 1e-5 : 1e-6)),
      .selected = sparse ? std::min(config.Int("index_topk"), rotary.context_length()) : 0,
      .attention = attention,
      .experts = ExpertsConfig::Read(config, {}),
      .layers = ReadLayers(config, sparse),
      .rotary = rotary};
  RETURN_IF_ERROR(config.status());
  return latent;
}

}  // namespace tandem
