// Kimi Linear, and the text models of Kimi K3 and Qwen3.5: docs/kimi.md has their equations.

#include <algorithm>
#include <array>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "engine/layers/depth_mix.h"
#include "engine/layers/vocabulary.h"
#include "engine/models/architecture.h"
#include "engine/models/delta_config.h"

namespace tandem {
namespace {

// How a sublayer, or the head, reads the residual.
struct Reader {
  Tensor Mixed(Pass& pass, const Depths& depths) const {
    return mix ? (*mix)(pass, depths) : depths.sum();
  }
  Tensor operator()(Pass& pass, const Depths& depths) const {
    return norm(pass, Mixed(pass, depths));
  }

  std::optional<DepthMix> mix;
  RmsNorm norm;
};

struct HybridLayer {
  absl::Status Attend(Depths& depths, Tensor rotation, Pass pass) const {
    const Tensor x = attention_input(pass, depths);
    if (starts_block) depths.StartBlock(pass.backend);
    return std::visit(
        [&]<class Kind>(const Kind& any) {
          if constexpr (std::is_same_v<Kind, DeltaAttention>) {
            return any.AddTo(depths.sum(), x, pass);
          } else {
            return any.AddTo(depths.sum(), x, rotation, pass);
          }
        },
        attention);
  }

  absl::Status FeedForward(const Depths& depths, Pass pass) const {
    const Tensor x = mlp_input(pass, depths);
    return std::visit([&](const auto& any) { return any.AddTo(depths.sum(), x, pass); }, mlp);
  }

  int scratch_columns() const {
    const auto columns = [](const auto& any) { return any.scratch_columns(); };
    return std::max(std::visit(columns, attention), std::visit(columns, mlp));
  }

  bool starts_block = false;
  Reader attention_input;
  std::variant<DeltaAttention, Attention, LatentAttention> attention;
  Reader mlp_input;
  std::variant<GatedMlp, Experts> mlp;
};

class DeltaModel : public Model {
 public:
  explicit DeltaModel(DeltaConfig config) : config_(std::move(config)) {}

  absl::Status Load(const ModelSource& source) {
    WeightLoader& loader = source.loader;
    // In a checkpoint with a vision tower, each family nests the text model in its own way.
    const std::string outer = kimi() && loader.Has("language_model") ? "language_model." : "";
    const bool nested = !kimi() && loader.Has("model.language_model");
    const std::string root = outer + (nested ? "model.language_model" : "model");
    const std::string embedding = root + ".embed_tokens";
    sizes_ = {.vocab_size = config_.vocab_size,
              .context_length = config_.context_length,
              .layers = static_cast<int>(config_.layers.size()),
              .width = config_.hidden};
    ASSIGN_OR_RETURN(vocabulary_,
                     Vocabulary::Load(loader, source.ranks, embedding, outer + "lm_head",
                                      config_.tied_embeddings, config_.vocab_size, config_.hidden));
    int largest = vocabulary_.scratch_columns();
    for (int index = 0; index < sizes_.layers; ++index) {
      ASSIGN_OR_RETURN(HybridLayer layer,
                       LoadLayer(source, absl::StrCat(root, ".layers.", index), index));
      largest = std::max(largest, layer.scratch_columns());
      layers_.push_back(std::move(layer));
    }
    ASSIGN_OR_RETURN(exit_, LoadReader(loader, root + ".output_attn_res", root + ".norm"));
    // The depths, a reader's mix and norm, the rotation and the largest sublayer.
    sizes_.scratch_columns = (config_.depths() + 2) * config_.hidden +
                             (config_.rotary ? config_.rotary->columns() : 0) + largest;
    return absl::OkStatus();
  }

  const ModelSizes& sizes() const override { return sizes_; }
  const Vocabulary& vocabulary() const override { return vocabulary_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    Depths depths(pass, config_.hidden, config_.depths());
    const Tensor rotation = config_.rotary ? (*config_.rotary)(pass) : Tensor();
    RETURN_IF_ERROR(vocabulary_.Embed(pass, depths.sum()));
    for (int index = 0; index < sizes_.layers; ++index) {
      RETURN_IF_ERROR(layers_[index].Attend(depths, rotation, pass));
      RETURN_IF_ERROR(layers_[index].FeedForward(depths, pass));
      pass.tap(index, depths.sum());
    }
    if (logit_rows.empty()) return absl::OkStatus();
    const Tensor x = exit_.Mixed(pass, depths);
    return vocabulary_.Logits(pass, x, logit_rows, exit_.norm, logits);
  }

  void Replay(Pass pass) const override {
    for (const HybridLayer& layer : layers_) {
      if (const auto* delta = std::get_if<DeltaAttention>(&layer.attention)) delta->Replay(pass);
    }
  }

 private:
  bool kimi() const { return config_.delta.family == DeltaFamily::kKimi; }

  absl::StatusOr<Reader> LoadReader(WeightLoader& loader, const std::string& mix,
                                    const std::string& norm) const {
    Reader reader;
    if (config_.block_layers > 0) {
      ASSIGN_OR_RETURN(reader.mix,
                       DepthMix::Load(loader, mix, config_.hidden, config_.norm_epsilon));
    }
    ASSIGN_OR_RETURN(reader.norm, RmsNorm::Load(loader, norm, config_.hidden, config_.norm_epsilon,
                                                config_.norm_offset));
    return reader;
  }

  absl::StatusOr<HybridLayer> LoadLayer(const ModelSource& source, const std::string& name,
                                        int index) {
    WeightLoader& loader = source.loader;
    HybridLayer layer;
    layer.starts_block = config_.block_layers > 0 && index % config_.block_layers == 0;
    ASSIGN_OR_RETURN(layer.attention_input,
                     LoadReader(loader, name + ".self_attention_res", name + ".input_layernorm"));
    RETURN_IF_ERROR(config_.layers[index].recurs ? LoadDelta(source, name, layer)
                                                 : LoadFull(source, name + ".self_attn", layer));
    ASSIGN_OR_RETURN(layer.mlp_input,
                     LoadReader(loader, name + ".mlp_res", name + ".post_attention_layernorm"));

    // Kimi's releases use both names, and transformers saves every layer under one or the other.
    const std::string plain = name + ".mlp";
    const std::string sparse = kimi() ? name + ".block_sparse_moe" : plain;
    if (config_.layers[index].routes) {
      ASSIGN_OR_RETURN(layer.mlp, Experts::Load(loader, source.ranks,
                                                loader.Spelling({sparse, plain}), config_.experts));
    } else {
      ASSIGN_OR_RETURN(
          layer.mlp,
          GatedMlp::Load(loader, source.ranks, loader.Spelling({plain, sparse}), config_.hidden,
                         config_.mlp_width, /*bias=*/false, config_.experts.activation));
    }
    return layer;
  }

  absl::Status LoadDelta(const ModelSource& source, const std::string& name, HybridLayer& layer) {
    ASSIGN_OR_RETURN(
        DeltaAttention attention,
        DeltaAttention::Load(source.loader, source.ranks,
                             name + (kimi() ? ".self_attn" : ".linear_attn"), config_.delta,
                             {sizes_.slot_bytes, sizes_.record_columns}));
    sizes_.slot_bytes += attention.slot_bytes(source.backend);
    sizes_.record_columns += attention.record_columns();
    layer.attention = std::move(attention);
    return absl::OkStatus();
  }

  absl::Status LoadFull(const ModelSource& source, const std::string& name, HybridLayer& layer) {
    if (const auto* latent = std::get_if<LatentAttentionConfig>(&config_.full)) {
      ASSIGN_OR_RETURN(
          LatentAttention attention,
          LatentAttention::Load(source.loader, source.ranks, name, *latent, sizes_.page_bytes));
      sizes_.page_bytes += attention.page_bytes(source.backend);
      layer.attention = std::move(attention);
    } else {
      ASSIGN_OR_RETURN(Attention attention,
                       Attention::Load(source.loader, source.ranks, name,
                                       std::get<AttentionConfig>(config_.full), sizes_.page_bytes));
      sizes_.page_bytes += source.backend.KvBytesPerPage(attention.shape());
      layer.attention = std::move(attention);
    }
    return absl::OkStatus();
  }

  const DeltaConfig config_;
  ModelSizes sizes_;
  Vocabulary vocabulary_;
  std::vector<HybridLayer> layers_;
  Reader exit_;
};

template <auto kRead>
absl::StatusOr<std::unique_ptr<Model>> LoadDeltaModel(const ModelSource& source) {
  return LoadStack<DeltaModel>(kRead(source.config), source);
}

constexpr auto kLoadKimi = LoadDeltaModel<DeltaConfig::ReadKimi>;
constexpr auto kLoadQwen = LoadDeltaModel<DeltaConfig::ReadQwen>;
constexpr auto kLoadQwenMoe = LoadDeltaModel<DeltaConfig::ReadQwenMoe>;

constexpr std::array kDeltaArchitectures = {
    Architecture{"KimiLinearForCausalLM", "kimi_linear", kLoadKimi},
    Architecture{"KimiK3ForConditionalGeneration", "kimi_k3", kLoadKimi},
    Architecture{"Qwen3_5ForCausalLM", "qwen3_5_text", kLoadQwen},
    Architecture{"Qwen3_5ForConditionalGeneration", "qwen3_5", kLoadQwen},
    Architecture{"Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", kLoadQwenMoe},
    Architecture{"Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", kLoadQwenMoe},
};

}  // namespace

std::span<const Architecture> DeltaArchitectures() { return kDeltaArchitectures; }

}  // namespace tandem
