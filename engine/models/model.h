#pragma once

#include <span>

#include "absl/status/status.h"
#include "engine/layers/pass.h"
#include "engine/model_sizes.h"

namespace tandem {

struct DecoderSpec;
class Vocabulary;

// An architecture's weights and equations. It holds nothing of any sequence.
class Model {
 public:
  virtual ~Model() = default;

  virtual const ModelShape& shape() const = 0;
  virtual const Vocabulary& vocabulary() const = 0;
  // What it was loaded from, if it is a plain stack of decoder layers.
  virtual const DecoderSpec* spec() const { return nullptr; }
  // The last layer at which a pipeline stage may start.
  virtual int last_cut() const { return shape().layers - 1; }
  // Runs every row through the layers of the pass's stage. The last stage writes the logits of
  // `logit_rows`, and any other gives its Handoff what the next needs.
  virtual absl::Status Forward(Pass pass, std::span<const int> logit_rows, Tensor logits) const = 0;
  // Advances the slots over rows that an earlier pass held back, from their records, exactly as if
  // it had not. The pass has no tokens and no held rows, and the pages need no change.
  virtual void Replay(const Pass& pass) const = 0;
};

}  // namespace tandem
