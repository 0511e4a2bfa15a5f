#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/layers/attention.h"
#include "engine/layers/rotary.h"

namespace tandem {

enum class DenseFamily { kLlama, kMistral, kQwen2, kQwen3 };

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
};

}  // namespace tandem
