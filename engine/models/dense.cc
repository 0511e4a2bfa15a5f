#include "engine/models/dense.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "engine/layers/gated_mlp.h"

namespace tandem {
namespace {

struct DenseLayer {
  absl::Status Forward(Tensor residual, Tensor rotation, Pass pass) const {
    const Tensor x = attention_norm(pass, residual);
    RETURN_IF_ERROR(attention.AddTo(residual, x, rotation, pass));
    const Tensor y = mlp_norm(pass, residual);
    return mlp.AddTo(residual, y, pass);
  }

  RmsNorm attention_norm;
  Attention attention;
  RmsNorm mlp_norm;
  GatedMlp mlp;
};

absl::StatusOr<DenseLayer> LoadLayer(const DenseConfig& config, int index, size_t page_offset,
                                     WeightLoader& loader, const Communicator& ranks) {
  const std::string name = absl::StrCat("model.layers.", index);
  const int hidden = config.attention.hidden;
  AttentionConfig attention = config.attention;
  attention.shape.window = config.windows[index];
  DenseLayer layer;
  ASSIGN_OR_RETURN(layer.attention_norm,
                   RmsNorm::Load(loader, name + ".input_layernorm", hidden, config.norm_epsilon));
  ASSIGN_OR_RETURN(layer.attention,
                   Attention::Load(loader, ranks, name + ".self_attn", attention, page_offset));
  ASSIGN_OR_RETURN(layer.mlp_norm, RmsNorm::Load(loader, name + ".post_attention_layernorm", hidden,
                                                 config.norm_epsilon));
  ASSIGN_OR_RETURN(layer.mlp, GatedMlp::Load(loader, ranks, name + ".mlp", hidden, config.mlp_width,
                                             config.mlp_bias));
  return layer;
}

class DenseModel : public Model {
 public:
  explicit DenseModel(Rotary rotary) : rotary_(std::move(rotary)) {}

  absl::Status Load(const DenseConfig& config, WeightLoader& loader, const Backend& backend,
                    const Communicator& ranks) {
    const int hidden = config.attention.hidden;
    const auto load_table = [&](const char* name) {
      return loader.LoadMatrix({{name, Slice::All(config.vocab_size)}}, Slice::All(hidden));
    };
    sizes_ = {.vocab_size = config.vocab_size,
              .context_length = rotary_.context_length(),
              .layers = static_cast<int>(config.windows.size()),
              .width = hidden};
    ASSIGN_OR_RETURN(embedding_, load_table("model.embed_tokens.weight"));
    for (int index = 0; index < sizes_.layers; ++index) {
      ASSIGN_OR_RETURN(DenseLayer layer,
                       LoadLayer(config, index, sizes_.page_bytes, loader, ranks));
      sizes_.page_bytes += backend.KvBytesPerPage(layer.attention.shape());
      layers_.push_back(std::move(layer));
    }
    ASSIGN_OR_RETURN(norm_, RmsNorm::Load(loader, "model.norm", hidden, config.norm_epsilon));
    head_ = embedding_;
    if (!config.tied_embeddings) {
      ASSIGN_OR_RETURN(head_, load_table("lm_head.weight"));
    }
    // The residual, two norms' outputs, the rotation, and the larger half of a layer.
    sizes_.scratch_columns =
        3 * hidden + config.attention.shape.head_dim +
        std::max(layers_[0].attention.scratch_columns(), layers_[0].mlp.scratch_columns());
    return absl::OkStatus();
  }

  const ModelSizes& sizes() const override { return sizes_; }

  absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const override {
    const Tensor rotation = rotary_(pass);
    const Tensor residual = pass.Take(sizes_.width);
    pass.backend.Embed(*embedding_, pass.tokens, residual);
    for (int index = 0; index < sizes_.layers; ++index) {
      RETURN_IF_ERROR(layers_[index].Forward(residual, rotation, pass));
      pass.tap(index, residual);
    }
    if (logit_rows.empty()) return absl::OkStatus();

    const Tensor chosen = pass.Take(sizes_.width).Rows(0, logits.rows);
    pass.backend.GatherRows(residual, logit_rows, chosen);
    pass.backend.RmsNorm(chosen, norm_.weight.values, norm_.epsilon, chosen);
    pass.backend.MatMul(chosen, *head_, /*bias=*/{}, logits);
    return absl::OkStatus();
  }

 private:
  ModelSizes sizes_;
  Rotary rotary_;
  std::shared_ptr<Matrix> embedding_;
  std::vector<DenseLayer> layers_;
  RmsNorm norm_;
  std::shared_ptr<Matrix> head_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Model>> LoadDenseModel(const DenseConfig& config,
                                                      WeightLoader& loader, const Backend& backend,
                                                      const Communicator& ranks) {
  auto model = std::make_unique<DenseModel>(config.rotary);
  RETURN_IF_ERROR(model->Load(config, loader, backend, ranks));
  return model;
}

}  // namespace tandem
