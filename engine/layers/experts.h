#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/checkpoint/config.h"
#include "engine/layers/gated_mlp.h"
#include "engine/layers/rms_norm.h"
#include "kernels/ops/experts.h"

namespace tandem {

struct ExpertsConfig {
  // What a family means by leaving a key out, or has no key for.
  struct Defaults {
    ExpertScore score = ExpertScore::kSigmoid;
    bool normalize = true;
    bool selection_bias = true;
  };

  // Reads every family's spelling of the keys, and records errors in `config`.
  static ExpertsConfig Read(const Config& config, const Defaults& defaults);

  int hidden = 0;
  int width = 0;  // Of one expert.
  Routing routing;
  Activation activation;
  bool selection_bias = false;
  int shared_width = 0;      // Of the MLP that every row passes through; 0 is none.
  bool shared_gate = false;  // Whether that is scaled by sigmoid(shared_expert_gate(x)).
  int latent = 0;            // If set, the routed experts work on a projection of this width.
  std::optional<float> latent_norm_epsilon;  // If set, their sum is normalised there.
  // If set, a table with this many rows chooses by token id, and there is no selection bias. The
  // model sets it for the layers that route so.
  int hashed_tokens = 0;
};

// A routed mixture of experts, with any shared expert. Each rank holds a share of the rows
// of every expert's matrices, so the ranks have equal work whichever experts are chosen.
class Experts {
 public:
  // `name` is the module that holds gate, experts and shared_experts, in any family's naming.
  static absl::StatusOr<Experts> Load(WeightLoader& loader, const Communicator& ranks,
                                      const std::string& name, const ExpertsConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden].
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x) const;

 private:
  // Around the routed experts, where they are narrower than the model.
  struct Latent {
    Linear down;
    std::optional<RmsNorm> norm;
    Linear up;  // This rank's rows.
  };

  absl::Status LoadRouter(WeightLoader& loader, const std::string& name,
                          const ExpertsConfig& config);
  absl::Status LoadHashing(WeightLoader& loader, const std::string& name, int tokens);
  absl::Status LoadRouted(WeightLoader& loader, const Communicator& ranks, const std::string& name,
                          const ExpertsConfig& config);
  absl::Status LoadLatent(WeightLoader& loader, const Communicator& ranks, const std::string& name,
                          const ExpertsConfig& config);

  ExpertChoices Route(Pass& pass, Tensor logits) const;
  absl::StatusOr<Tensor> Mix(Pass& pass, Tensor x, ExpertChoices choices) const;
  // `input` is x, or its latent.
  absl::StatusOr<Tensor> Routed(Pass& pass, Tensor input, Tensor logits) const;

  Routing routing_;
  Linear router_;
  Vector selection_bias_;
  std::vector<std::unique_ptr<Matrix>> experts_of_token_;  // [hashed_tokens, chosen], to be summed
  std::unique_ptr<Matrix> gate_up_;
  std::unique_ptr<Matrix> down_;
  std::optional<Latent> latent_;
  std::optional<GatedMlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace tandem
