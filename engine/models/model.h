#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "engine/layers/pass.h"

namespace tandem {

struct ModelSizes {
  int vocab_size = 0;
  int context_length = 0;
  int layers = 0;
  int width = 0;            // Of a layer's output.
  int scratch_columns = 0;  // The most that a pass takes at once.
  size_t page_bytes = 0;    // For all layers.
};

// An architecture's weights and equations. It holds nothing of any sequence.
class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelSizes& sizes() const = 0;
  // Runs every row through the layers, and writes the logits of `logit_rows`.
  virtual absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const = 0;
};

}  // namespace tandem
