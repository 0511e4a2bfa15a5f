#include "engine/layers/experts.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem {

absl::StatusOr<Experts> Experts::Load(WeightLoader& loader, const Communicator& ranks,
                                      const std::string& name, const ExpertsConfig& config) {
  Experts layer;
  RETURN_IF_ERROR(layer.LoadRouter(loader, name, config));
  ASSIGN_OR_RETURN(layer.routed_, ExpertMatrices::Load(loader, ranks, name + ".experts", config));
  if (config.latent > 0) {
    RETURN_IF_ERROR(layer.LoadLatent(loader, ranks, name, config));
  }
  if (config.shared_width > 0) {
    const std::string shared = name + (config.shared_gate ? ".shared_expert" : ".shared_experts");
    const MlpConfig mlp = {
        .hidden = config.hidden, .width = config.shared_width, .activation = config.activation};
    ASSIGN_OR_RETURN(layer.shared_, GatedMlp::Load(loader, ranks, shared, mlp));
  }
  if (config.shared_gate) {
    ASSIGN_OR_RETURN(layer.shared_gate_,
                     Linear::Load(loader, {{name + ".shared_expert_gate", Slice::All(1)}},
                                  config.hidden, /*bias=*/false));
  }
  return layer;
}

absl::Status Experts::LoadRouter(WeightLoader& loader, const std::string& name,
                                 const ExpertsConfig& config) {
  routing_ = config.routing;
  const Slice experts = Slice::All(routing_.experts);
  const std::string router = name + "." + config.router_module;
  ASSIGN_OR_RETURN(router_, Linear::Load(loader, {{router, experts}}, config.hidden,
                                         config.interleaved_with_biases, {.exact = true}));
  if (config.hashed_tokens > 0) {
    RETURN_IF_ERROR(LoadHashing(loader, router + ".tid2eid", config.hashed_tokens));
  } else if (config.selection_bias) {
    const std::string bias = loader.Spelling(
        {router + ".e_score_correction_bias", router + ".bias", name + ".e_score_correction_bias"});
    ASSIGN_OR_RETURN(selection_bias_, loader.LoadVector({{bias, experts}}));
  }
  if (!config.expert_scales.empty()) {
    ASSIGN_OR_RETURN(expert_scales_,
                     loader.LoadVector({{name + "." + config.expert_scales, experts}}));
  }
  return absl::OkStatus();
}

// A backend may round a matrix to bfloat16, which keeps eight bits, so each table holds one byte of
// the experts' numbers.
absl::Status Experts::LoadHashing(WeightLoader& loader, const std::string& name, int tokens) {
  ASSIGN_OR_RETURN(const std::vector<float> experts,
                   loader.ReadIndices(name, {tokens, routing_.chosen}, routing_.experts));
  std::vector<float> part(experts.size());
  for (int shift = 0; 1 << shift < std::max(routing_.experts, 2); shift += 8) {
    for (size_t i = 0; i < part.size(); ++i)
      part[i] = static_cast<int>(experts[i]) & (0xFF << shift);
    ASSIGN_OR_RETURN(experts_of_token_.emplace_back(),
                     loader.MakeMatrix({tokens, routing_.chosen}, part));
  }
  return absl::OkStatus();
}

absl::Status Experts::LoadLatent(WeightLoader& loader, const Communicator& ranks,
                                 const std::string& name, const ExpertsConfig& config) {
  const std::string prefix = name + ".routed_expert_";
  const int hidden = config.hidden;
  Latent& latent = latent_.emplace();
  ASSIGN_OR_RETURN(latent.down,
                   Linear::Load(loader, {{prefix + "down_proj", Slice::All(config.latent)}}, hidden,
                                /*bias=*/false));
  if (const auto epsilon = config.latent_norm_epsilon) {
    ASSIGN_OR_RETURN(latent.norm, RmsNorm::Load(loader, prefix + "norm", config.latent, *epsilon));
  }
  ASSIGN_OR_RETURN(latent.up,
                   Linear::Load(loader, {{prefix + "up_proj", ranks.Cover(hidden)}}, config.latent,
                                /*bias=*/false));
  return absl::OkStatus();
}

ExpertChoices Experts::Route(Pass& pass, Tensor logits) const {
  const ExpertChoices choices = {pass.Take(routing_.chosen), pass.Take(routing_.chosen)};
  for (size_t i = 0; i < experts_of_token_.size(); ++i) {
    // The weights are not written yet, so their memory can hold the tables after the first.
    const Tensor part = i == 0 ? choices.experts : choices.weights;
    pass.backend.Embed(*experts_of_token_[i], pass.tokens, {.winners = pass.winners}, part);
    if (i > 0) pass.backend.Add(part, choices.experts);
  }
  pass.backend.experts().Route(routing_, logits, {selection_bias_.values, expert_scales_.values},
                               /*choose=*/experts_of_token_.empty(), choices);
  return choices;
}

absl::StatusOr<Tensor> Experts::Mix(Pass& pass, Tensor x, ExpertChoices choices) const {
  ExpertOps& ops = pass.backend.experts();
  const MatrixShape& down = routed_.down->shape();
  const Tensor order = pass.Take(ExpertOps::OrderColumns(routing_.chosen));
  const Tensor own_inner =
      pass.AsShareOfOperand(pass.TakeRows(routing_.chosen, routed_.gate_up->shape().outputs()));
  ops.Activate(x, choices.experts, {*routed_.gate_up, routed_.gate_up_biases.values}, order,
               own_inner);
  ASSIGN_OR_RETURN(const Tensor inner, pass.Join(own_inner, down.columns, /*as_operand=*/true));
  const Tensor mixed = pass.Take(down.rows);
  ops.Combine(inner, choices, {*routed_.down, routed_.down_biases.values}, order,
              pass.TakeRows(routing_.chosen, down.rows), mixed);
  return mixed;
}

absl::StatusOr<Tensor> Experts::Routed(Pass& pass, Tensor input, Tensor logits) const {
  const ExpertChoices choices = Route(pass, logits);
  ASSIGN_OR_RETURN(const Tensor own_mixed, Mix(pass, input, choices));
  pass.ShowExperts(choices.experts);
  if (!latent_) return own_mixed;
  ASSIGN_OR_RETURN(Tensor mixed, pass.Join(own_mixed, latent_->up.inputs()));
  if (latent_->norm) mixed = (*latent_->norm)(pass, mixed);
  return latent_->up(pass, mixed);
}

absl::StatusOr<Tensor> Experts::OwnColumns(Pass& pass, Tensor x, Tensor router_input) const {
  // The products of x come one after another, so that a GPU can start them together.
  const Tensor logits = router_(pass, router_input);
  const Tensor activations = shared_ ? shared_->Activate(pass, x) : Tensor();
  const Tensor gates = shared_gate_ ? (*shared_gate_)(pass, x) : Tensor();
  const Tensor input =
      latent_ ? latent_->down.Into(pass, x, pass.TakeOperand(latent_->down.outputs())) : x;
  ASSIGN_OR_RETURN(const Tensor sum, Routed(pass, input, logits));
  if (!shared_) return sum;
  ASSIGN_OR_RETURN(const Tensor shared, shared_->Down(pass, activations));
  if (shared_gate_) pass.backend.experts().GateRows(gates, shared);
  pass.backend.Add(shared, sum);
  return sum;
}

}  // namespace tandem
