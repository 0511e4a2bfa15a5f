#pragma once

// A decoder-only transformer, as data. A family of models is a function that fills this in from a
// config.json.

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/layers/attention.h"
#include "engine/layers/delta_attention.h"
#include "engine/layers/experts.h"
#include "engine/layers/latent_attention.h"
#include "engine/layers/rotary.h"

namespace tandem {

// x += attention(norm(x)), and then x += mlp(norm(x)).
struct LayerSpec {
  std::variant<AttentionConfig, LatentAttentionConfig, DeltaAttentionConfig> attention;
  std::variant<MlpConfig, ExpertsConfig> mlp;
  // The names of their modules in a checkpoint, within the layer's.
  std::string attention_module = "self_attn";
  std::string mlp_module = "mlp";
};

struct DecoderSpec {
  // The most sums that attention residuals keep for a row, the embedding included.
  int depths() const {
    const int count = layers.size();
    return block_layers == 0 ? 1 : 1 + (count + block_layers - 1) / block_layers;
  }

  int vocab_size = 0;
  int context_length = 0;
  int hidden = 0;
  bool tied_embeddings = false;
  float norm_epsilon = 0;
  float norm_offset = 0;  // Added to the weights of the norms between sublayers.
  int block_layers = 0;   // In each block of the attention residuals; 0 is a plain residual.
  // The most positions that latent attention selects for a row; 0 is all. A layer without an
  // indexer uses the selection of the nearest one below.
  int selected = 0;
  std::optional<Rotary> rotary;
  std::vector<LayerSpec> layers;  // At least one.
  std::string prefix = "model.";  // Of the names of the embedding, the layers and the last norm.
  std::string layers_module = "layers";
  std::string head = "lm_head";
};

}  // namespace tandem
