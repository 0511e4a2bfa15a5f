#include "engine/models/deepseek_v4_config.h"

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/models/size_limits.h"

namespace tandem {
namespace {

// These keep every product of sizes within an int.
constexpr int kMaxHyperLayers = 1024;
constexpr int kMaxHyperWidth = 1 << 16;
constexpr int kMaxHashEntries = 1 << 24;  // In one layer's table of experts by token.

// A kind of layer, as layer_types and as compress_ratios name it.
struct LayerKind {
  std::string_view type;
  int ratio;
  std::string_view ratio_key;  // An older way than compress_rates to give it another ratio.
  Compression compression;
};

constexpr std::array kLayerKinds = {
    LayerKind{"sliding_attention", 0, "", Compression::kNone},
    LayerKind{"compressed_sparse_attention", 4, "compress_rate_csa", Compression::kSparse},
    LayerKind{"heavily_compressed_attention", 128, "compress_rate_hca", Compression::kHeavy},
};

void RefuseOtherFeatures(const Config& config) {
  for (const char* key : {"attention_bias", "mlp_bias"}) {
    if (config.Bool(key, false)) config.Refuse(key, "biases are not supported");
  }
  for (const char* key : {"num_key_value_heads", "n_shared_experts", "n_group"}) {
    if (config.Int(key, 1, 0) != 1) config.Refuse(key, "only 1 is supported");
  }
  if (!config.Bool("norm_topk_prob", true)) {
    config.Refuse("norm_topk_prob", "only true is supported");
  }
}

CompressedAttentionConfig ReadAttention(const Config& config) {
  const CompressedAttentionConfig attention = {
      .hidden = config.IntUpTo("hidden_size", kMaxHyperWidth),
      .heads = config.IntUpTo("num_attention_heads", kMaxHeads),
      .head_dim = config.IntUpTo("head_dim", kMaxEntryWidth),
      .query_rank = config.IntUpTo("q_lora_rank", kMaxHyperWidth),
      .groups = config.Int("o_groups"),
      .group_rank = config.IntUpTo("o_lora_rank", kMaxHyperWidth),
      .window = config.IntUpTo("sliding_window", kMaxHyperWidth),
      .index_heads = config.IntUpTo("index_n_heads", kMaxHeads),
      .index_head_dim = config.IntUpTo("index_head_dim", kMaxEntryWidth),
      .index_top = config.IntUpTo("index_topk", kMaxHyperWidth),
      .norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", 1e-6))};
  if (attention.heads % attention.groups != 0) {
    config.Refuse("o_groups", "it must divide num_attention_heads");
  }
  return attention;
}

ExpertsConfig ReadExperts(const Config& config) {
  ExpertsConfig experts = ExpertsConfig::Read(config, {.score = ExpertScore::kSqrtSoftplus});
  experts.routing.scale = static_cast<float>(config.Positive("routed_scaling_factor", 1.5));
  experts.shared_width = experts.width;
  if (!config.IsInfinite("swiglu_limit")) {
    experts.activation.limit = static_cast<float>(config.Positive("swiglu_limit", 10));
  }
  return experts;
}

// The lists may be longer than the layers: they go on for the blocks that draft.
void ReadCompression(const Config& config, std::vector<HyperBlockConfig>& layers) {
  const bool by_type = config.Has("layer_types");
  const char* key = by_type ? "layer_types" : "compress_ratios";
  const std::vector<std::string> types = config.Strings("layer_types");
  const std::vector<int> ratios = config.Ints("compress_ratios");
  if ((by_type ? types.size() : ratios.size()) < layers.size()) {
    return config.Refuse(key, absl::StrCat("it must cover all ", layers.size(), " layers"));
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    const auto* kind = by_type ? std::ranges::find(kLayerKinds, types[i], &LayerKind::type)
                               : std::ranges::find(kLayerKinds, ratios[i], &LayerKind::ratio);
    if (kind == kLayerKinds.end()) {
      return config.Refuse(key, by_type ? "sliding_attention, compressed_sparse_attention and "
                                          "heavily_compressed_attention are supported"
                                        : "0, 4 and 128 are supported");
    }
    CompressedAttentionConfig& attention = layers[i].attention;
    attention.compression = kind->compression;
    if (kind->compression == Compression::kNone) continue;
    const int rate =
        config.Child("compress_rates").IntUpTo(kind->type, kMaxHyperWidth, kind->ratio);
    attention.ratio = config.IntUpTo(kind->ratio_key, kMaxHyperWidth, rate);
  }
}

void ReadHashing(const Config& config, int vocab_size, std::vector<HyperBlockConfig>& layers) {
  const size_t first_scored = config.Int("num_hash_layers", 3, 0);
  const bool by_type = config.Has("mlp_layer_types");
  const std::vector<std::string> types = config.Strings("mlp_layer_types");
  for (size_t i = 0; i < layers.size(); ++i) {
    if (by_type && (i >= types.size() || (types[i] != "hash_moe" && types[i] != "moe"))) {
      return config.Refuse("mlp_layer_types", "each layer must be hash_moe or moe");
    }
    const bool hashed = by_type ? types[i] == "hash_moe" : i < first_scored;
    if (!hashed) continue;
    ExpertsConfig& experts = layers[i].experts;
    experts.hashed_tokens = vocab_size;
    if (const int most = kMaxHashEntries / experts.routing.chosen; vocab_size > most) {
      return config.Refuse(
          "vocab_size", absl::StrCat("with layers that route by token it can be at most ", most));
    }
  }
}

int ReadRotatedColumns(const Config& config, const CompressedAttentionConfig& attention) {
  constexpr char kFactor[] = "partial_rotary_factor";
  const auto share = [&](const Config& place) {
    return static_cast<int>(attention.head_dim * std::min(place.Positive(kFactor, 0.125), 2.0));
  };
  const std::string_view key = config.Spelling({kFactor, "qk_rope_head_dim"});
  const int columns = key == kFactor ? share(config) : config.Int(key);
  if (columns == 0 || columns % 2 != 0 ||
      columns > std::min(attention.head_dim, attention.index_head_dim)) {
    config.Refuse(key, "an even part of head_dim and of index_head_dim must turn");
  }
  for (const char* name : {"main", "compress"}) {
    const Config rope = config.Child("rope_parameters").Child(name);
    if (rope.Has(kFactor) && share(rope) != columns) {
      rope.Refuse(kFactor, absl::StrCat("every layer must turn ", columns, " values of a head"));
    }
  }
  return columns;
}

// `name` is "main" or "compress". Where one set of parameters stands for both, it scales only the
// second, and without YaRN's larger amplitude.
Rotary ReadRotary(const Config& config, std::string_view name, int columns) {
  const bool compress = name == "compress";
  const double theta = compress ? config.Positive("compress_rope_theta", 160000)
                                : config.Positive("rope_theta", 10000);
  const Config rope = config.Child(config.Spelling({"rope_scaling", "rope_parameters"}));
  if (rope.Has(name) || !compress) return Rotary(config, rope.Child(name), theta, columns);
  if (rope.Positive("rope_theta", theta) != theta) {
    rope.Refuse("rope_theta", "give rope_theta and compress_rope_theta at the top level");
  }
  return Rotary(config, rope, theta, columns, /*attention_factor=*/1);
}

}  // namespace

absl::StatusOr<DeepseekV4Config> DeepseekV4Config::Read(const Config& config) {
  RefuseOtherFeatures(config);
  const int vocab_size = config.Int("vocab_size");
  const CompressedAttentionConfig attention = ReadAttention(config);
  const StreamMixing mixing = {.streams = config.IntUpTo("hc_mult", kMaxStreams, 4),
                               .iterations = config.IntUpTo("hc_sinkhorn_iters", 1000, 20),
                               .epsilon = static_cast<float>(config.Positive("hc_eps", 1e-6)),
                               .norm_epsilon = attention.norm_epsilon};
  std::vector<HyperBlockConfig> layers(config.IntUpTo("num_hidden_layers", kMaxHyperLayers),
                                       {mixing, attention, ReadExperts(config)});
  ReadCompression(config, layers);
  ReadHashing(config, vocab_size, layers);
  const int columns = ReadRotatedColumns(config, attention);
  RETURN_IF_ERROR(config.status());
  DeepseekV4Config result = {.vocab_size = vocab_size,
                             .context_length = config.Int("max_position_embeddings"),
                             .tied_embeddings = config.Bool("tie_word_embeddings", false),
                             .layers = std::move(layers),
                             .window_rotary = ReadRotary(config, "main", columns),
                             .compressed_rotary = ReadRotary(config, "compress", columns)};
  RETURN_IF_ERROR(config.status());
  return result;
}

}  // namespace tandem
