#pragma once

#include <string>

#include "engine/checkpoint/config.h"
#include "engine/layers/linear.h"

namespace tandem {

// From hidden_act (silu or situ) and swiglu_limit. Errors are recorded in `config`.
Activation ReadActivation(const Config& config);

// What a checkpoint appends to the name of a module for its three matrices.
struct MlpNames {
  static MlpNames Under(const WeightLoader& loader, const std::string& module);

  std::string gate;
  std::string up;
  std::string down;
};

struct MlpConfig {
  int hidden = 0;
  int width = 0;
  bool bias = false;
  Activation activation;
  bool fused = false;  // The gates and then the values are one matrix, gate_up_proj.
};

// down(activation(gate(x), up(x)))
class GatedMlp {
 public:
  static absl::StatusOr<GatedMlp> Load(WeightLoader& loader, const Communicator& ranks,
                                       const std::string& name, const MlpConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden].
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x) const {
    return Down(pass, Activate(pass, x));
  }
  // Its two halves.
  Tensor Activate(Pass& pass, Tensor x) const {
    return gate_and_up_.Into(pass, x, pass.AsShareOfOperand(pass.Take(gate_and_up_.outputs())));
  }
  absl::StatusOr<Tensor> Down(Pass& pass, Tensor activations) const {
    return down_(pass, activations);
  }

 private:
  Linear gate_and_up_;
  OutputLinear down_;
};

}  // namespace tandem
