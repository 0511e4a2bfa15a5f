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
};

// down(activation(gate(x), up(x)))
class GatedMlp {
 public:
  static absl::StatusOr<GatedMlp> Load(WeightLoader& loader, const Communicator& ranks,
                                       const std::string& name, const MlpConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden].
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x) const {
    return down_(pass, gate_and_up_(pass, x));
  }

 private:
  Linear gate_and_up_;
  OutputLinear down_;
};

}  // namespace tandem
