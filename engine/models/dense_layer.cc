#include "engine/models/dense_layer.h"

#include <algorithm>

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<DenseLayer> DenseLayer::Load(const DenseConfig& config, const std::string& name,
                                            int index, size_t page_offset, WeightLoader& loader,
                                            const Communicator& ranks) {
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
  if (config.routed[index]) {
    ASSIGN_OR_RETURN(layer.mlp, Experts::Load(loader, ranks, name + ".mlp", config.experts));
  } else {
    ASSIGN_OR_RETURN(layer.mlp, GatedMlp::Load(loader, ranks, name + ".mlp", hidden,
                                               config.mlp_width, config.mlp_bias));
  }
  return layer;
}

int DenseLayer::scratch_columns() const {
  return std::max(attention.scratch_columns(),
                  std::visit([](const auto& block) { return block.scratch_columns(); }, mlp));
}

absl::Status DenseLayer::Forward(Tensor residual, Tensor rotation, Pass pass) const {
  const Tensor x = attention_norm(pass, residual);
  RETURN_IF_ERROR(attention.AddTo(residual, x, rotation, pass));
  const Tensor y = mlp_norm(pass, residual);
  return std::visit([&](const auto& block) { return block.AddTo(residual, y, pass); }, mlp);
}

}  // namespace tandem
