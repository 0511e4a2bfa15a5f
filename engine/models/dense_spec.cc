#include "engine/models/dense_spec.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "engine/models/size_limits.h"
#include "engine/models/text_model.h"

namespace tandem {
namespace {

constexpr int64_t kMaxAttentionWidth = 1 << 24;

}  // namespace

void CheckHeads(const Config& config, const AttentionShape& shape) {
  if (shape.heads % shape.kv_heads != 0) {
    config.Refuse("num_key_value_heads", "it must divide num_attention_heads");
  }
  if (shape.head_dim == 0 || shape.head_dim % 2 != 0 ||
      int64_t{shape.heads} * shape.head_dim > kMaxAttentionWidth) {
    config.Refuse("head_dim", absl::StrCat("heads of ", shape.head_dim, " are not supported"));
  }
}

DecoderSpec DenseSpec(const Config& config, const DenseTraits& traits) {
  const std::string activation = config.String("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") {
    config.Refuse("hidden_act", "only silu is supported");
  }
  DecoderSpec spec = {
      .hidden = config.Int("hidden_size"),
      .tied_embeddings = config.Bool("tie_word_embeddings", traits.tied_embeddings),
      .norm_epsilon = static_cast<float>(config.Positive("rms_norm_eps", traits.norm_epsilon))};
  AttentionShape shape = {.heads = config.Int("num_attention_heads")};
  shape.kv_heads = config.Int("num_key_value_heads", shape.heads);
  shape.head_dim = config.Int("head_dim", traits.head_dim.value_or(spec.hidden / shape.heads));
  CheckHeads(config, shape);
  AttentionConfig attention = {.hidden = spec.hidden,
                               .shape = shape,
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
  spec.rotary.emplace(config, shape.head_dim, traits.partial_rotary_factor, traits.rotary);
  spec.context_length = spec.rotary->context_length();
  return spec;
}

std::vector<bool> ReadSlidingLayers(const Config& config, std::vector<bool> usual) {
  const std::vector<std::string> types = config.Strings("layer_types");
  if (types.empty()) return usual;
  const auto known = [](const std::string& type) {
    return type == "sliding_attention" || type == "full_attention";
  };
  if (types.size() != usual.size() || !std::ranges::all_of(types, known)) {
    config.Refuse("layer_types", "each layer must be full_attention or sliding_attention");
    return usual;
  }
  for (size_t i = 0; i < types.size(); ++i) usual[i] = types[i] == "sliding_attention";
  return usual;
}

void AddWindows(const Config& config, const std::vector<bool>& usually_slides, int usual_window,
                DecoderSpec& spec) {
  if (config.IsNull("sliding_window")) return;
  const int window = config.Int("sliding_window", usual_window);
  const std::vector<bool> slides = ReadSlidingLayers(config, usually_slides);
  for (size_t index = 0; index < spec.layers.size(); ++index) {
    if (slides[index]) AttentionOf(spec.layers[index]).shape.window = window;
  }
}

void AddWindows(const Config& config, int first, int usual_window, DecoderSpec& spec) {
  std::vector<bool> slides(std::min<size_t>(first, spec.layers.size()), false);
  slides.resize(spec.layers.size(), true);
  AddWindows(config, slides, usual_window, spec);
}

void PlaceTextModel(const ModelSource& source, const char* published_prefix, DecoderSpec& spec) {
  const TextModelNames names = FindTextModel(source.loader, published_prefix);
  spec.prefix = names.prefix;
  spec.head = names.head;
  const bool headless = !source.loader.Has(names.head);
  const bool tied_text = source.config.Text().Bool("tie_word_embeddings", headless);
  spec.tied_embeddings = source.config.Bool("tie_word_embeddings", tied_text);
}

}  // namespace tandem
