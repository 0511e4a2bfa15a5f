#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/layers/attention.h"
#include "engine/layers/experts.h"
#include "engine/layers/rotary.h"

namespace tandem {

enum class DenseFamily { kLlama, kMistral, kQwen2, kQwen3, kQwen3Moe };

// What the dense families' configs say, with each family's defaults filled in.
struct DenseConfig {
  static absl::StatusOr<DenseConfig> Read(const Config& config, DenseFamily family);

  int vocab_size;
  int mlp_width;
  bool mlp_bias;
  bool tied_embeddings;
  float norm_epsilon;
  AttentionConfig attention;
  std::vector<int> windows;  // For each layer; 0 is none.
  Rotary rotary;
  ExpertsConfig experts;
  std::vector<bool> routed;  // For each layer, whether it has experts in place of the MLP.
};

}  // namespace tandem
