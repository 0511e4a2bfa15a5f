#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "engine/checkpoint/config.h"
#include "kernels/ops/experts.h"

namespace tandem {

struct ExpertsConfig {
  // What a family means by leaving a key out, or has no key for.
  struct Defaults {
    ExpertScore score = ExpertScore::kSigmoid;
    bool normalize = true;
    bool selection_bias = true;
    std::string_view width_key = "moe_intermediate_size";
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
  std::string router_module = "gate";
  std::string
      expert_scales;  // If not empty, the tensor by which the chosen weights are multiplied.
  // gpt-oss's layout: the router and all matrices have biases, and gates and values take turns.
  bool interleaved_with_biases = false;
};

// Whether a layer of Qwen's has experts, by decoder_sparse_step and mlp_only_layers.
std::vector<bool> ReadQwenRoutedLayers(const Config& config, int layers);

}  // namespace tandem
