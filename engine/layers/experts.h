#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "engine/layers/expert_matrices.h"
#include "engine/layers/experts_config.h"
#include "engine/layers/gated_mlp.h"
#include "engine/layers/rms_norm.h"
#include "kernels/ops/experts.h"

namespace tandem {

// A routed mixture of experts, with any shared expert. Each rank holds a share of the rows
// of every expert's matrices, so the ranks have equal work whichever experts are chosen.
class Experts {
 public:
  // `name` is the module that holds gate, experts and shared_experts, in any family's naming.
  static absl::StatusOr<Experts> Load(WeightLoader& loader, const Communicator& ranks,
                                      const std::string& name, const ExpertsConfig& config);

  // This rank's columns of the result, [rows, its Cover of hidden].
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x) const { return OwnColumns(pass, x, x); }
  // The same, where the router has an input of its own.
  absl::StatusOr<Tensor> OwnColumns(Pass& pass, Tensor x, Tensor router_input) const;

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
  absl::Status LoadLatent(WeightLoader& loader, const Communicator& ranks, const std::string& name,
                          const ExpertsConfig& config);

  ExpertChoices Route(Pass& pass, Tensor logits) const;
  absl::StatusOr<Tensor> Mix(Pass& pass, Tensor x, ExpertChoices choices) const;
  // `input` is x, or its latent.
  absl::StatusOr<Tensor> Routed(Pass& pass, Tensor input, Tensor logits) const;

  Routing routing_;
  Linear router_;
  Vector selection_bias_;
  Vector expert_scales_;
  std::vector<std::unique_ptr<Matrix>> experts_of_token_;  // [hashed_tokens, chosen], to be summed
  ExpertMatrices routed_;
  std::optional<Latent> latent_;
  std::optional<GatedMlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace tandem
