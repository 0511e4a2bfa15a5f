#include "engine/layers/gated_mlp.h"

#include "absl/status/status_macros.h"

namespace tandem {

Activation ReadActivation(const Config& config) {
  Activation activation;  // Its limit of 0 means none.
  if (!config.IsInfinite("swiglu_limit")) {
    activation.limit = static_cast<float>(config.Number("swiglu_limit", 0));
  }
  if (activation.limit < 0) config.Refuse("swiglu_limit", "it cannot be negative");
  const std::string name = config.String("hidden_act", "silu");
  if (name == "situ") {
    activation.gate_bound = config.Positive("activation_situ_beta");
    activation.value_bound = config.Positive("activation_situ_linear_beta", 0);
  } else if (name != "silu" && name != "swish") {
    config.Refuse("hidden_act", "silu and situ are supported");
  }
  return activation;
}

MlpNames MlpNames::Under(const WeightLoader& loader, const std::string& module) {
  const auto has = [&](const char* name) { return loader.Has(module + name); };
  if (!has(".gate_proj") && (has(".w1") || has(".w2"))) return {".w1", ".w3", ".w2"};
  return {".gate_proj", ".up_proj", ".down_proj"};
}

absl::StatusOr<GatedMlp> GatedMlp::Load(WeightLoader& loader, const Communicator& ranks,
                                        const std::string& name, const MlpConfig& config) {
  const Slice share = ranks.Cover(config.width);
  const MlpNames names = MlpNames::Under(loader, name);
  std::vector<Part> parts = {{name + names.gate, share}, {name + names.up, share}};
  if (config.fused) {
    parts = {{name + ".gate_up_proj", share.Within(2 * share.whole, 0)},
             {name + ".gate_up_proj", share.Within(2 * share.whole, share.whole)}};
  }
  GatedMlp mlp;
  ASSIGN_OR_RETURN(
      mlp.gate_and_up_,
      Linear::Load(loader, parts, config.hidden, config.bias,
                   {.gated = true, .activation = config.activation, .adaptable = true}));
  ASSIGN_OR_RETURN(mlp.down_, OutputLinear::Load(loader, ranks, name + names.down, config.hidden,
                                                 config.width, config.bias));
  return mlp;
}

}  // namespace tandem
