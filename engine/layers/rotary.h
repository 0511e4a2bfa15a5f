#pragma once

#include <optional>
#include <vector>

#include "engine/checkpoint/config.h"

namespace tandem {

// What a family means by leaving a key out, and the kinds of RoPE that only some families have.
struct RotaryOptions {
  double theta = 10000;
  std::optional<int> context_length;
  bool proportional = false;
  // If set, LongRoPE is allowed, for sequences of up to this length; 0 is the model's context.
  std::optional<int> served_context;
};

// What a config says of rotary position embedding (RoPE): plain, linear, llama3, YaRN, LongRoPE or
// proportional.
class Rotary {
 public:
  // Reads both the old layout (rope_theta, rope_scaling) and the new (rope_parameters). Errors go
  // to the config's status. All of a head turns, unless the architecture has a `partial_factor`,
  // which is then the default of partial_rotary_factor.
  Rotary(const Config& config, int head_dim, std::optional<double> partial_factor = {},
         RotaryOptions options = {});

  // The object that holds the parameters, in either layout.
  static Config ParametersIn(const Config& config) {
    return config.Child(config.Has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  }

  // For an architecture with parameters for each type of layer, which finds them itself. `rope` is
  // the object that holds one set; its own rope_theta and attention_factor override the arguments.
  Rotary(const Config& config, const Config& rope, double theta, int columns,
         std::optional<double> attention_factor = {});
  Rotary(const Config& config, const Config& rope, const RotaryOptions& options, int columns);

  // For each pair of values that turns, in radians for each position.
  const std::vector<float>& frequencies() const { return frequencies_; }
  // What the cosines and sines are multiplied by.
  float amplitude() const { return amplitude_; }
  // The positions that the model is meant for: YaRN may extend max_position_embeddings.
  int context_length() const { return context_length_; }
  // What latent attention multiplies its scores by under YaRN's mscale_all_dim.
  float softmax_gain() const { return softmax_gain_; }

 private:
  void Read(const Config& config, const Config& rope, const RotaryOptions& options, int columns,
            std::optional<double> attention_factor);
  void ScaleAsLlama3(const Config& rope);
  void ScaleAsLongRope(const Config& config, const Config& rope, int served_context);
  void StopSlowPairs(const Config& rope);
  void ScaleAsYarn(const Config& config, const Config& rope, double theta,
                   std::optional<double> attention_factor);

  std::vector<float> frequencies_;
  float amplitude_ = 1;
  float softmax_gain_ = 1;
  int context_length_ = 0;
};

}  // namespace tandem
