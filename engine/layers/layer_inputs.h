#pragma once

#include <string>

#include "engine/layers/linear.h"
#include "engine/layers/model_source.h"
#include "engine/layers/vocabulary.h"

namespace tandem {

struct LayerInputsConfig {
  int vocab_size = 0;
  int hidden = 0;
  int layers = 0;
  int width = 0;  // Of one layer's input.
  float norm_epsilon = 0;
};

// The per-layer embeddings of Gemma 4's small models. Each layer gets an input of its own: the sum
// of a second embedding of the token and a normalised projection of the first.
class LayerInputs {
 public:
  // `prefix` is that of the model's embedding.
  static absl::StatusOr<LayerInputs> Load(const ModelSource& source, const std::string& prefix,
                                          const LayerInputsConfig& config);

  // From the tokens' embeddings to the inputs of all layers, [rows, layers * width].
  absl::StatusOr<Tensor> operator()(Pass& pass, Tensor embedded) const;

 private:
  int layers_ = 0;
  Vocabulary table_;
  Linear projection_;  // This rank's rows.
  RmsNorm norm_;
};

}  // namespace tandem
