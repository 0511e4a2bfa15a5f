#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/layers/experts.h"
#include "engine/layers/latent_attention.h"
#include "engine/layers/rotary.h"

namespace tandem {

enum class LatentFamily { kDeepSeekV3, kDeepSeekV32, kGlm };

// What the latent families' configs say, with each family's defaults filled in.
struct LatentConfig {
  static absl::StatusOr<LatentConfig> Read(const Config& config, LatentFamily family);

  struct Layer {
    bool indexes;  // Otherwise it uses the selection of the nearest such layer below, if any.
    bool routes;   // Otherwise its MLP is dense.
  };

  int vocab_size;
  int mlp_width;
  bool tied_embeddings;
  float norm_epsilon;
  int selected;                     // The most positions that a row attends to; 0 is all.
  LatentAttentionConfig attention;  // Of a layer that indexes.
  ExpertsConfig experts;
  std::vector<Layer> layers;
  Rotary rotary;
};

}  // namespace tandem
