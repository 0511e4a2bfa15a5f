#pragma once

// What the families with grouped-query attention in every layer read alike.

#include <optional>
#include <vector>

#include "engine/models/decoder_spec.h"

namespace tandem {

// Where a family's layers differ from the plainest, and what it means by leaving a key out.
struct DenseTraits {
  std::optional<int> head_dim;  // Unset, the heads share the hidden size.
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;
  double norm_epsilon = 1e-6;
  bool tied_embeddings = false;
  std::optional<double> partial_rotary_factor;  // Unset, all of a head must turn.
  RotaryOptions rotary;
};

// Refuses heads that do not fit together, and sizes past the limits.
void CheckHeads(const Config& config, const AttentionShape& shape);

// A stack of equal layers without windows. It has no layers if the config is at fault.
DecoderSpec DenseSpec(const Config& config, const DenseTraits& traits);

inline AttentionConfig& AttentionOf(LayerSpec& layer) {
  return std::get<AttentionConfig>(layer.attention);
}

// Which layers have a sliding window: those that layer_types names, or else the `usual` ones.
std::vector<bool> ReadSlidingLayers(const Config& config, std::vector<bool> usual);

// Gives the config's window to the sliding layers. If the key is absent, the window is
// `usual_window`, of which 0 is none.
void AddWindows(const Config& config, const std::vector<bool>& usually_slides, int usual_window,
                DecoderSpec& spec);
// The same, where the layers from `first` on usually slide.
void AddWindows(const Config& config, int first, int usual_window, DecoderSpec& spec);

// Takes `spec` as the text model of a checkpoint that also sees images. See FindTextModel.
void PlaceTextModel(const ModelSource& source, const char* published_prefix, DecoderSpec& spec);

}  // namespace tandem
