#include "engine/draft/dspark/dspark_config.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "engine/layers/vocabulary.h"

namespace tandem {
namespace {

constexpr int kMaxBlockSize = 31;
constexpr int kMaxMarkovRank = 1 << 16;
constexpr size_t kMaxTaps = 64;
constexpr int kMaxTappedWidth = 1 << 22;    // Keeps a row of all taps within an int.
constexpr int kMaxReducedTarget = 1 << 24;  // The offsets in d2t pass through float32.

void RequireEqual(const Config& config, std::string_view key, int targets) {
  if (config.Int(key, targets) != targets) {
    config.Refuse(key, absl::StrCat("the target's is ", targets));
  }
}

DsparkLayout FindLayout(const Config& config) {
  if (config.Has("speculators_model_type")) {
    if (config.String("speculators_model_type", "") != "dspark") {
      config.Refuse("speculators_model_type", "only dspark is supported");
    }
    return DsparkLayout::kSpeculators;
  }
  const std::vector<std::string> names = config.Strings("architectures");
  const std::string name = names.empty() ? "" : names[0];
  if (name == "Qwen3DSparkModel") return DsparkLayout::kDeepSpec;
  if (config.Has("dspark_block_size")) return DsparkLayout::kDeepSeekV4;
  if (name != "DSparkDraftModel") {
    config.Refuse("architectures",
                  "a worker drafts with Qwen3DSparkModel or DSparkDraftModel, or with DeepSeek V4 "
                  "if it has dspark_block_size; other models draft on workers of their own (see "
                  "--draft-workers)");
  }
  return DsparkLayout::kDeepSpec;
}

// `first_output` is the number that stands for the output of layer 0.
std::vector<int> ReadTaps(const Config& config, std::string_view key, int layers,
                          int first_output = 0) {
  std::vector<int> taps = config.Ints(key, first_output + DsparkConfig::kEmbeddingTap);
  for (int& tap : taps) tap -= first_output;
  if (taps.empty() || taps.size() > kMaxTaps || std::ranges::max(taps) >= layers) {
    config.Refuse(
        key, absl::StrCat("it must name 1 to ", kMaxTaps, " of the target's ", layers, " layers"));
  }
  return taps;
}

// SpecForge keeps a drafter's own settings in dflash_config, and the others at the top level.
Config HolderOf(const Config& config, std::string_view key) {
  const Config nested = config.Child("dflash_config");
  return nested.Has(key) ? nested : config;
}

// The other drafters that SpecForge describes in dflash_config.
void RefuseSpecForgeVariants(const Config& nested) {
  if (nested.String("projector_type", "dspark") != "dspark") {
    nested.Refuse("projector_type", "only dspark is supported");
  }
  const std::string attention = nested.String("attention_mode", "gqa");
  if (attention != "gqa" && attention != "mha") {
    nested.Refuse("attention_mode", "gqa and mha are supported");
  }
  if (nested.String("confidence_head_input", "post_norm") != "post_norm") {
    nested.Refuse("confidence_head_input", "only post_norm is supported");
  }
  for (const char* key : {"causal", "fc_layernorm"}) {
    if (nested.Bool(key, false)) nested.Refuse(key, "only false is supported");
  }
}

void ReadDenseHeads(const Config& config, DsparkConfig& dspark) {
  dspark.draft_vocab_size =
      config.IntUpTo("draft_vocab_size", dspark.vocab_size, dspark.vocab_size);
  if (dspark.draft_vocab_size < dspark.vocab_size && dspark.vocab_size > kMaxReducedTarget) {
    config.Refuse("draft_vocab_size",
                  absl::StrCat("it needs a vocab_size of at most ", kMaxReducedTarget));
  }
  dspark.markov_rank =
      HolderOf(config, "markov_rank").IntUpTo("markov_rank", kMaxMarkovRank, {}, 0);
  const Config typed = HolderOf(config, "markov_head_type");
  const std::string type = typed.String("markov_head_type", "vanilla");
  if (type != "vanilla" && type != "gated") {
    typed.Refuse("markov_head_type", "vanilla and gated are supported");
  }
  dspark.gated_markov = type == "gated";

  const auto flag = [&](const char* key, bool usual) {
    return HolderOf(config, key).Bool(key, usual);
  };
  const bool specforge = config.Has("dflash_config");
  const bool trained = config.Child("dflash_config").Number("confidence_head_alpha", 0) > 0;
  dspark.has_confidence = flag("enable_confidence_head", !specforge || trained);
  dspark.confidence_reads_markov = flag("confidence_head_with_markov", !specforge);
}

void ReadDense(const Config& config, int layers, DsparkConfig& dspark) {
  const auto holder = [&](const char* key) { return HolderOf(config, key); };
  const bool speculators = dspark.layout == DsparkLayout::kSpeculators;
  if (speculators) {
    RequireEqual(config, "target_hidden_size", dspark.hidden);
    dspark.taps = ReadTaps(config, "aux_hidden_state_layer_ids", layers, /*first_output=*/1);
  } else {
    RequireEqual(config, "num_target_layers", layers);
    RefuseSpecForgeVariants(config.Child("dflash_config"));
    dspark.taps = ReadTaps(holder("target_layer_ids"), "target_layer_ids", layers);
  }
  // speculators saves this key since it has had it. Before that, its anchors never predicted.
  const bool anchor_predicts =
      holder("sample_from_anchor").Bool("sample_from_anchor", !speculators);
  dspark.first_predicting_row = anchor_predicts ? 0 : 1;
  dspark.block_size = holder("block_size")
                          .IntUpTo("block_size", kMaxBlockSize, {},
                                   /*min=*/dspark.first_predicting_row + 1);
  dspark.mask_token =
      holder("mask_token_id").IntUpTo("mask_token_id", dspark.vocab_size - 1, {}, 0);
  ReadDenseHeads(config, dspark);
}

void ReadBesideV4(const Config& config, int layers, DsparkConfig& dspark) {
  RequireEqual(config, "num_hidden_layers", layers);
  dspark.block_size = config.IntUpTo("dspark_block_size", kMaxBlockSize);
  dspark.mask_token = config.IntUpTo("dspark_noise_token_id", dspark.vocab_size - 1, {}, 0);
  dspark.taps = ReadTaps(config, "dspark_target_layer_ids", layers);
  dspark.markov_rank = config.IntUpTo("dspark_markov_rank", kMaxMarkovRank, {}, 0);
}

}  // namespace

Config DsparkConfig::Layers(const Config& config) const {
  return layout == DsparkLayout::kSpeculators ? config.Child("transformer_layer_config") : config;
}

absl::StatusOr<DsparkConfig> DsparkConfig::Read(const Config& config, const Model& target) {
  const ModelShape& shape = target.shape();
  DsparkConfig dspark = {.layout = FindLayout(config),
                         .hidden = target.vocabulary().hidden(),
                         .vocab_size = shape.vocab_size,
                         .draft_vocab_size = shape.vocab_size};
  const Config layers = dspark.Layers(config);
  RequireEqual(layers, "vocab_size", shape.vocab_size);
  RequireEqual(layers, "hidden_size", dspark.hidden);
  if (dspark.hidden > kMaxTappedWidth) {
    layers.Refuse("hidden_size",
                  absl::StrCat("with a drafter it can be at most ", kMaxTappedWidth));
  }
  if (dspark.dense()) {
    ReadDense(config, shape.layers, dspark);
  } else {
    ReadBesideV4(config, shape.layers, dspark);
  }
  RETURN_IF_ERROR(config.status());
  return dspark;
}

}  // namespace tandem
