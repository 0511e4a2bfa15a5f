#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/layers/attention.h"
#include "engine/layers/delta_attention.h"
#include "engine/layers/experts.h"
#include "engine/layers/latent_attention.h"
#include "engine/layers/rotary.h"

namespace tandem {

// What the configs of the families with delta attention say, with their defaults filled in. Each
// reader takes the text model's config, or one that holds it as text_config.
struct DeltaConfig {
  static absl::StatusOr<DeltaConfig> ReadKimi(const Config& whole);
  static absl::StatusOr<DeltaConfig> ReadQwen(const Config& whole);
  static absl::StatusOr<DeltaConfig> ReadQwenMoe(const Config& whole);

  struct Layer {
    bool recurs;  // Otherwise it has full attention.
    bool routes;  // Otherwise its MLP is dense.
  };

  // The most sums that attention residuals keep for a row, the embedding included.
  int depths() const {
    const int count = layers.size();
    return block_layers == 0 ? 1 : 1 + (count + block_layers - 1) / block_layers;
  }

  int vocab_size = 0;
  int context_length = 0;
  int hidden = 0;
  int mlp_width = 0;
  bool tied_embeddings = false;
  float norm_epsilon = 0;
  float norm_offset = 0;  // Added to the weights of the norms outside delta attention.
  int block_layers = 0;   // In each block of the attention residuals; 0 is a plain residual.
  DeltaAttentionConfig delta;
  std::variant<AttentionConfig, LatentAttentionConfig> full;
  std::optional<Rotary> rotary;
  ExpertsConfig experts;
  std::vector<Layer> layers;
};

}  // namespace tandem
