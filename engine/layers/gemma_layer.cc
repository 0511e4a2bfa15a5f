#include "engine/layers/gemma_layer.h"

#include <cmath>

#include "absl/status/status_macros.h"

namespace tandem {

absl::StatusOr<GemmaLayer> GemmaLayer::Load(const ModelSource& source, const std::string& name,
                                            const GemmaLayerConfig& config) {
  WeightLoader& loader = source.loader;
  const int hidden = config.mlp.hidden;
  const auto norm = [&](const char* module) {
    return RmsNorm::Load(loader, name + module, hidden, config.norm_epsilon, config.norm_offset);
  };
  GemmaLayer layer;
  ASSIGN_OR_RETURN(layer.attention_input_, norm(".input_layernorm"));
  ASSIGN_OR_RETURN(layer.attention_,
                   Attention::Load(source, name + ".self_attn", config.attention));
  ASSIGN_OR_RETURN(layer.attention_output_, norm(".post_attention_layernorm"));
  ASSIGN_OR_RETURN(layer.mlp_input_, norm(".pre_feedforward_layernorm"));
  ASSIGN_OR_RETURN(layer.mlp_, GatedMlp::Load(loader, source.ranks, name + ".mlp", config.mlp));
  ASSIGN_OR_RETURN(layer.mlp_output_, norm(".post_feedforward_layernorm"));

  if (config.experts) {
    Sparse& sparse = layer.sparse_.emplace();
    ASSIGN_OR_RETURN(sparse.mlp_output, norm(".post_feedforward_layernorm_1"));
    const float shrink = 1 / std::sqrt(static_cast<float>(hidden));
    ASSIGN_OR_RETURN(sparse.router_input, RmsNorm::FromTensor(loader, name + ".router.scale",
                                                              hidden, config.norm_epsilon,
                                                              /*offset=*/0, shrink));
    ASSIGN_OR_RETURN(sparse.input, norm(".pre_feedforward_layernorm_2"));
    ASSIGN_OR_RETURN(sparse.experts, Experts::Load(loader, source.ranks, name, *config.experts));
    ASSIGN_OR_RETURN(sparse.output, norm(".post_feedforward_layernorm_2"));
  }
  if (const int width = config.input_width; width > 0) {
    const auto linear = [&](const char* module, int outputs, int inputs) {
      return Linear::Load(loader, {{name + module, Slice::All(outputs)}}, inputs, /*bias=*/false,
                          {.adaptable = true});
    };
    OwnInput& own = layer.own_input_.emplace();
    ASSIGN_OR_RETURN(own.gate, linear(".per_layer_input_gate", width, hidden));
    ASSIGN_OR_RETURN(own.projection, linear(".per_layer_projection", hidden, width));
    ASSIGN_OR_RETURN(own.output, norm(".post_per_layer_input_norm"));
  }
  if (config.has_scalar) {
    ASSIGN_OR_RETURN(const std::vector<float> scalar,
                     loader.ReadFloats(name + ".layer_scalar", {1}));
    layer.scalar_ = scalar[0];
  }
  return layer;
}

absl::Status GemmaLayer::Forward(Pass pass, Tensor residual, Tensor rotation,
                                 Tensor own_input) const {
  const int hidden = residual.columns;
  const Tensor x = attention_input_.Into(pass, residual, pass.TakeOperand(hidden));
  Pass attention_pass = pass;
  ASSIGN_OR_RETURN(const Tensor own_attended, attention_.OwnColumns(attention_pass, x, rotation));
  ASSIGN_OR_RETURN(const Tensor attended, attention_pass.Join(own_attended, hidden));
  attention_output_.Into(pass, attended, attended);
  pass.backend.AddAndNorm(attended, residual, mlp_input_.weight.values, mlp_input_.epsilon, x);

  Pass mlp_pass = pass;
  ASSIGN_OR_RETURN(const Tensor own_fed, mlp_.OwnColumns(mlp_pass, x));
  ASSIGN_OR_RETURN(const Tensor fed, mlp_pass.Join(own_fed, hidden));
  RETURN_IF_ERROR(AddExperts(mlp_pass, residual, fed));
  pass.backend.Add(mlp_output_.Into(pass, fed, fed), residual);

  AddOwnInput(pass, residual, own_input);
  if (scalar_ != 1) pass.backend.Rescale(residual, scalar_, /*bound=*/0);
  return absl::OkStatus();
}

absl::Status GemmaLayer::AddExperts(Pass pass, Tensor residual, Tensor fed) const {
  if (!sparse_) return absl::OkStatus();
  const int hidden = residual.columns;
  sparse_->mlp_output.Into(pass, fed, fed);
  const Tensor scored = sparse_->router_input.Into(pass, residual, pass.TakeOperand(hidden));
  const Tensor x = sparse_->input.Into(pass, residual, pass.TakeOperand(hidden));
  ASSIGN_OR_RETURN(const Tensor own_mixed, sparse_->experts.OwnColumns(pass, x, scored));
  ASSIGN_OR_RETURN(const Tensor mixed, pass.Join(own_mixed, hidden));
  pass.backend.Add(sparse_->output.Into(pass, mixed, mixed), fed);
  return absl::OkStatus();
}

void GemmaLayer::AddOwnInput(Pass pass, Tensor residual, Tensor own_input) const {
  if (!own_input_) return;
  pass.backend.GateValues(kGelu, own_input_->gate(pass, residual), own_input);
  const Tensor update = own_input_->projection(pass, own_input);
  pass.backend.Add(own_input_->output.Into(pass, update, update), residual);
}

}  // namespace tandem
