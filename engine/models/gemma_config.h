#pragma once

#include <optional>
#include <vector>

#include "engine/layers/gemma_layer.h"
#include "engine/layers/layer_inputs.h"
#include "engine/layers/rotary.h"
#include "engine/models/text_model.h"

namespace tandem {

// The text model of Gemma 3 or Gemma 4.
struct GemmaConfig {
  // These record what is wrong in the source's config.
  static GemmaConfig ReadGemma3(const ModelSource& source);
  static GemmaConfig ReadGemma4(const ModelSource& source);

  int vocab_size = 0;
  int hidden = 0;
  bool tied_embeddings = true;
  float logit_bound = 0;  // 0 is none.
  TextModelNames names;
  Rotary sliding_rotary;
  Rotary full_rotary;
  std::vector<GemmaLayerConfig> layers;
  // From this layer on, each reads the keys and values of the last of its type before this one.
  int first_sharing_layer = 0;
  std::optional<LayerInputsConfig> layer_inputs;
};

}  // namespace tandem
