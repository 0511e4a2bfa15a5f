#pragma once

#include <optional>
#include <string>

#include "engine/layers/attention.h"
#include "engine/layers/experts.h"

namespace tandem {

struct GemmaLayerConfig {
  AttentionConfig attention;
  MlpConfig mlp;
  std::optional<ExpertsConfig> experts;  // They run beside the MLP.
  float norm_epsilon = 0;
  float norm_offset = 0;    // Added to the norms' weights.
  int input_width = 0;      // Of the layer's own input from LayerInputs; 0 is none.
  bool has_scalar = false;  // Whether layer_scalar multiplies the residual at the end.
};

// A decoder layer with a norm on each side of each sublayer:
//   x += norm(attention(norm(x)))
//   x += norm(mlp(norm(x))), or with experts norm(norm(mlp(norm(x))) + norm(experts(norm(x))))
//   x += norm(projection(gelu(gate(x)) * the layer's own input)), if it has one
class GemmaLayer {
 public:
  // `name` is the layer's module.
  static absl::StatusOr<GemmaLayer> Load(const ModelSource& source, const std::string& name,
                                         const GemmaLayerConfig& config);

  // Updates the residual. `own_input` is as wide as the config says, and is overwritten.
  absl::Status Forward(Pass pass, Tensor residual, Tensor rotation, Tensor own_input) const;

  int page_part() const { return attention_.page_part(); }

 private:
  struct Sparse {
    RmsNorm mlp_output;
    RmsNorm router_input;
    RmsNorm input;
    Experts experts;
    RmsNorm output;
  };

  // Every rank has these small matrices whole.
  struct OwnInput {
    Linear gate;
    Linear projection;
    RmsNorm output;
  };

  // Turns the MLP's result, `fed`, into its sum with the experts'.
  absl::Status AddExperts(Pass pass, Tensor residual, Tensor fed) const;
  void AddOwnInput(Pass pass, Tensor residual, Tensor own_input) const;

  RmsNorm attention_input_;
  Attention attention_;
  RmsNorm attention_output_;
  RmsNorm mlp_input_;
  GatedMlp mlp_;
  std::optional<Sparse> sparse_;
  RmsNorm mlp_output_;
  std::optional<OwnInput> own_input_;
  float scalar_ = 1;
};

}  // namespace tandem
