// GLM-5 to 5.2, DeepSeek V3 and V3.2, and Kimi K2.

#include <algorithm>
#include <array>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "engine/layers/vocabulary.h"
#include "engine/models/architecture.h"
#include "engine/models/latent_config.h"

namespace tandem {
namespace {

struct LatentLayer {
  absl::Status Forward(Tensor residual, Tensor rotation, Selection selection, Pass pass) const {
    const Tensor x = attention_norm(pass, residual);
    RETURN_IF_ERROR(attention.AddTo(residual, x, rotation, pass, selection));
    const Tensor y = mlp_norm(pass, residual);
    return std::visit([&](const auto& any) { return any.AddTo(residual, y, pass); }, mlp);
  }

  int scratch_columns() const {
    return std::max(attention.scratch_columns(),
                    std::visit([](const auto& any) { return any.scratch_columns(); }, mlp));
  }

  RmsNorm attention_norm;
  LatentAttention attention;
  RmsNorm mlp_norm;
  std::variant<GatedMlp, Experts> mlp;
};

absl::StatusOr<LatentLayer> LoadLayer(const LatentConfig& config, int index, size_t page_offset,
                                      WeightLoader& loader, const Communicator& ranks) {
  const std::string name = absl::StrCat("model.layers.", index);
  const int hidden = config.attention.hidden;
  const auto norm = [&](const char* module) {
    return RmsNorm::Load(loader, name + module, hidden, config.norm_epsilon);
  };
  LatentAttentionConfig attention = config.attention;
  if (!config.layers[index].indexes) attention.indexer.reset();
  LatentLayer layer;
  ASSIGN_OR_RETURN(layer.attention_norm, norm(".input_layernorm"));
  ASSIGN_OR_RETURN(layer.attention, LatentAttention::Load(loader, ranks, name + ".self_attn",
                                                          attention, page_offset));
  ASSIGN_OR_RETURN(layer.mlp_norm, norm(".post_attention_layernorm"));
  if (config.layers[index].routes) {
    ASSIGN_OR_RETURN(layer.mlp, Experts::Load(loader, ranks, name + ".mlp", config.experts));
  } else {
    ASSIGN_OR_RETURN(layer.mlp,
                     GatedMlp::Load(loader, ranks, name + ".mlp", hidden, config.mlp_width,
                                    /*bias=*/false, config.experts.activation));
  }
  return layer;
}

class LatentModel : public Model {
 public:
  explicit LatentModel(LatentConfig config) : config_(std::move(config)) {}

  absl::Status Load(const ModelSource& source) {
    const int hidden = config_.attention.hidden;
    sizes_ = {.vocab_size = config_.vocab_size,
              .context_length = config_.rotary.context_length(),
              .layers = static_cast<int>(config_.layers.size()),
              .width = hidden};
    ASSIGN_OR_RETURN(vocabulary_,
                     Vocabulary::Load(source.loader, source.ranks, "model.embed_tokens", "lm_head",
                                      config_.tied_embeddings, config_.vocab_size, hidden));
    int largest = vocabulary_.scratch_columns();
    for (int index = 0; index < sizes_.layers; ++index) {
      ASSIGN_OR_RETURN(LatentLayer layer,
                       LoadLayer(config_, index, sizes_.page_bytes, source.loader, source.ranks));
      sizes_.page_bytes += layer.attention.page_bytes(source.backend);
      largest = std::max(largest, layer.scratch_columns());
      layers_.push_back(std::move(layer));
    }
    ASSIGN_OR_RETURN(norm_,
                     RmsNorm::Load(source.loader, "model.norm", hidden, config_.norm_epsilon));
    // The residual and two norms' outputs, the rotation, the selection and the largest sublayer.
    sizes_.scratch_columns = 3 * hidden + config_.rotary.columns() + config_.selected + largest;
    return absl::OkStatus();
  }

  const ModelSizes& sizes() const override { return sizes_; }
  const Vocabulary& vocabulary() const override { return vocabulary_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    const Tensor rotation = config_.rotary(pass);
    // A layer with an indexer overwrites it, and the layers above share it.
    const Selection selection =
        config_.selected > 0 ? Selection::In(pass.Take(config_.selected)) : Selection();
    const Tensor residual = pass.Take(sizes_.width);
    RETURN_IF_ERROR(vocabulary_.Embed(pass, residual));
    for (int index = 0; index < sizes_.layers; ++index) {
      RETURN_IF_ERROR(layers_[index].Forward(residual, rotation, selection, pass));
      pass.tap(index, residual);
    }
    return vocabulary_.Logits(pass, residual, logit_rows, norm_, logits);
  }

 private:
  const LatentConfig config_;
  ModelSizes sizes_;
  Vocabulary vocabulary_;
  std::vector<LatentLayer> layers_;
  RmsNorm norm_;
};

template <LatentFamily kFamily>
absl::StatusOr<std::unique_ptr<Model>> LoadLatent(const ModelSource& source) {
  return LoadStack<LatentModel>(LatentConfig::Read(source.config, kFamily), source);
}

constexpr std::array kLatentArchitectures = {
    Architecture{"GlmMoeDsaForCausalLM", "glm_moe_dsa", LoadLatent<LatentFamily::kGlm>},
    Architecture{"DeepseekV32ForCausalLM", "deepseek_v32", LoadLatent<LatentFamily::kDeepSeekV32>},
    Architecture{"DeepseekV3ForCausalLM", "deepseek_v3", LoadLatent<LatentFamily::kDeepSeekV3>},
    Architecture{"DeepseekV3ForCausalLM", "kimi_k2", LoadLatent<LatentFamily::kDeepSeekV3>},
};

}  // namespace

std::span<const Architecture> LatentArchitectures() { return kLatentArchitectures; }

}  // namespace tandem
