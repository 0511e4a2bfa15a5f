#include "engine/draft/mtp/mtp_spec.h"

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr std::array<std::string_view, 5> kNamedAsDeepSeek = {
    "DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "Glm4MoeForCausalLM",
    "Glm4MoeLiteForCausalLM", "GlmMoeDsaForCausalLM"};
constexpr std::array<std::string_view, 5> kNamedAsQwen = {
    "Qwen3NextForCausalLM", "Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"};

constexpr std::string_view kOtherDrafters = "use --draft ngram, or name a drafter";

// The layer follows the model's last.
MtpSpec DeepSeekMtpNames(const DecoderSpec& model) {
  const std::string layer = absl::StrCat(model.prefix, "layers.", model.layers.size(), ".");
  return {.embedding_norm = layer + "enorm",
          .hidden_norm = layer + "hnorm",
          .projection = layer + "eh_proj",
          .output_norm = layer + "shared_head.norm",
          .layer_prefix = layer};
}

MtpSpec QwenMtpNames() {
  return {.embedding_norm = "mtp.pre_fc_norm_embedding",
          .hidden_norm = "mtp.pre_fc_norm_hidden",
          .projection = "mtp.fc",
          .output_norm = "mtp.norm",
          .layer_prefix = "mtp.layers.0."};
}

// Whether the layer attends to earlier positions, and needs no other layer's selection for it.
bool AttendsByItself(const DecoderSpec& model, const LayerSpec& layer) {
  if (const auto* latent = std::get_if<LatentAttentionConfig>(&layer.attention)) {
    return model.selected == 0 || latent->indexer.has_value();
  }
  return std::holds_alternative<AttentionConfig>(layer.attention);
}

}  // namespace

absl::StatusOr<MtpSpec> MtpSpec::Read(const ModelSource& source, const Model& target,
                                      std::string_view architecture) {
  const bool qwen = std::ranges::count(kNamedAsQwen, architecture) > 0;
  if (!qwen && std::ranges::count(kNamedAsDeepSeek, architecture) == 0) {
    return absl::InvalidArgumentError(absl::StrCat(
        "mtp runs the multi-token prediction layer of GLM, DeepSeek V3 to V3.2, Qwen3.5 and "
        "Qwen3-Next, and this model is a ",
        architecture, "; ", kOtherDrafters));
  }
  const DecoderSpec& model = *target.spec();
  const Config config = source.config.Text();
  const char* count_key = qwen ? "mtp_num_hidden_layers" : "num_nextn_predict_layers";
  if (config.Int(count_key, 1, /*min=*/0) == 0) {
    config.Refuse(count_key,
                  absl::StrCat("the model has no multi-token prediction layer; ", kOtherDrafters));
  }
  if (config.Bool("mtp_use_dedicated_embeddings", false)) {
    config.Refuse("mtp_use_dedicated_embeddings", "only false is supported");
  }
  MtpSpec mtp = qwen ? QwenMtpNames() : DeepSeekMtpNames(model);
  mtp.shares_selection = model.selected > 0 && config.Bool("index_share_for_mtp_iteration", false);

  const auto like = std::ranges::find_if(
      model.layers, [&](const LayerSpec& layer) { return AttendsByItself(model, layer); });
  if (like == model.layers.end()) {
    config.Refuse("layer_types", "mtp needs a model with a full_attention layer");
  }
  RETURN_IF_ERROR(config.status());
  if (!source.loader.Has(mtp.projection)) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the checkpoint has no multi-token prediction layer (no tensor ", mtp.projection,
        ".weight), as happens when transformers saves one; ", kOtherDrafters));
  }
  mtp.layer = *like;
  mtp.layer.mlp = model.layers.back().mlp;
  return mtp;
}

}  // namespace tandem
