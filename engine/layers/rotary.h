#pragma once

#include <vector>

#include "engine/checkpoint/config.h"
#include "engine/layers/pass.h"

namespace tandem {

// Rotary position embedding: plain, linear, llama3 or YaRN.
class Rotary {
 public:
  // Reads both the old layout (rope_theta, rope_scaling) and the new (rope_parameters). Errors go
  // to the config's status.
  Rotary(const Config& config, int head_dim);

  // The positions that the model is meant for: YaRN may extend max_position_embeddings.
  int context_length() const { return context_length_; }

  // [rows, head_dim]: each row's cosines, then its sines.
  Tensor operator()(Pass& pass) const;

 private:
  void ScaleAsLlama3(const Config& rope);
  void ScaleAsYarn(const Config& config, const Config& rope, double theta);

  std::vector<float> frequencies_;  // [head_dim / 2], radians per position
  float amplitude_ = 1;
  int context_length_;
};

}  // namespace tandem
