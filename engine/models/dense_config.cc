#include "engine/models/dense_config.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "engine/models/size_limits.h"

namespace tandem {
namespace {

constexpr int64_t kMaxAttentionWidth = 1 << 24;

std::vector<int> ReadWindows(const Config& config, DenseFamily family) {
  const int layers = config.Int("num_hidden_layers");
  if (layers > kMaxLayers) {
    config.Refuse("num_hidden_layers", absl::StrCat("at most ", kMaxLayers, " are supported"));
    return {};
  }
  std::vector<int> windows(layers, 0);
  const bool slides = family == DenseFamily::kMistral ||
                      (family != DenseFamily::kLlama && config.Bool("use_sliding_window", false));
  if (!slides || config.IsNull("sliding_window")) return windows;

  const int window = config.Int("sliding_window", 4096);
  const bool all_slide = family == DenseFamily::kMistral || family == DenseFamily::kQwen3Moe;
  const int first = all_slide ? 0 : config.Int("max_window_layers", 28, 0);
  const std::vector<std::string> types = config.Strings("layer_types");
  for (int layer = 0; layer < layers; ++layer) {
    if (types.empty()) {
      windows[layer] = layer >= first ? window : 0;
    } else if (types.size() == layers && types[layer] == "sliding_attention") {
      windows[layer] = window;
    } else if (types.size() != layers || types[layer] != "full_attention") {
      config.Refuse("layer_types", "each layer must be full_attention or sliding_attention");
    }
  }
  return windows;
}

AttentionConfig ReadAttention(const Config& config, DenseFamily family, float epsilon) {
  AttentionConfig attention = {.hidden = config.Int("hidden_size")};
  AttentionShape& shape = attention.shape;
  shape.heads = config.Int("num_attention_heads");
  shape.kv_heads = config.Int("num_key_value_heads", shape.heads);
  shape.head_dim =
      config.Int("head_dim", family == DenseFamily::kQwen3 ? 128 : attention.hidden / shape.heads);
  if (shape.heads % shape.kv_heads != 0) {
    config.Refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  if (shape.head_dim == 0 || shape.head_dim % 2 != 0 ||
      int64_t{shape.heads} * shape.head_dim > kMaxAttentionWidth) {
    config.Refuse("head_dim", absl::StrCat("heads of ", shape.head_dim, " are not supported"));
  }
  const bool qwen3 = family == DenseFamily::kQwen3 || family == DenseFamily::kQwen3Moe;
  const bool configurable = family == DenseFamily::kLlama || qwen3;
  attention.output_bias = configurable && config.Bool("attention_bias", false);
  attention.qkv_bias = attention.output_bias || family == DenseFamily::kQwen2;
  if (qwen3) attention.head_norm_epsilon = epsilon;
  return attention;
}

void ReadExperts(const Config& config, DenseConfig& dense) {
  dense.experts = ExpertsConfig::Read(
      config, {.score = ExpertScore::kSoftmax, .normalize = false, .selection_bias = false});
  // Some releases keep this key of Qwen2's, but have no shared expert.
  dense.experts.shared_width = 0;
  dense.experts.shared_gate = false;
  const int step = config.Int("decoder_sparse_step", 1);
  const std::vector<int> unrouted = config.Ints("mlp_only_layers");
  for (int layer = 0; layer < dense.routed.size(); ++layer) {
    dense.routed[layer] = (layer + 1) % step == 0 && std::ranges::count(unrouted, layer) == 0;
  }
}

}  // namespace

absl::StatusOr<DenseConfig> DenseConfig::Read(const Config& config, DenseFamily family) {
  const std::string activation = config.String("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.Refuse("hidden_act", "only silu is supported");
  }
  const auto epsilon = static_cast<float>(config.Positive("rms_norm_eps", 1e-6));
  const AttentionConfig attention = ReadAttention(config, family, epsilon);
  RETURN_IF_ERROR(config.status());
  DenseConfig dense = {.vocab_size = config.Int("vocab_size"),
                       .mlp_width = config.Int("intermediate_size"),
                       .mlp_bias = family == DenseFamily::kLlama && config.Bool("mlp_bias", false),
                       .tied_embeddings = config.Bool("tie_word_embeddings", false),
                       .norm_epsilon = epsilon,
                       .attention = attention,
                       .windows = ReadWindows(config, family),
                       .rotary = Rotary(config, attention.shape.head_dim)};
  dense.routed.resize(dense.windows.size());
  if (family == DenseFamily::kQwen3Moe) ReadExperts(config, dense);
  RETURN_IF_ERROR(config.status());
  return dense;
}

}  // namespace tandem
