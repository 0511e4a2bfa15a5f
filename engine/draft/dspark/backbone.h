#pragma once

#include <memory>
#include <string>

#include "engine/draft/capture.h"
#include "engine/draft/dspark/dspark_config.h"
#include "engine/layers/model_source.h"
#include "engine/layers/pass.h"

namespace tandem {

// The layers of a DSpark drafter. Each remembers a sequence's positions by keys and values that it
// makes from one shared context vector. Only the rows of a block pass through them.
class Backbone {
 public:
  virtual ~Backbone() = default;

  virtual void StoreContext(Tensor context, Pass pass) const = 0;
  // As Model::Replay.
  virtual void Replay(const Pass& /*pass*/) const {}
  // Replaces the embedded blocks in `x` with what the final norm takes.
  virtual absl::Status Run(Tensor x, Pass pass, const DraftCapture& capture) const = 0;
};

// A backbone, and what else differs between the forms of DSpark.
struct DsparkForm {
  std::unique_ptr<Backbone> backbone;
  float norm_epsilon = 0;
  // Names of modules.
  std::string projection;
  std::string context_norm;
  std::string heads;  // Precedes "norm", "markov_head" and "confidence_head".
  // The confidence head has a bias and reads the final norm's output, not its input.
  bool confidence_after_norm = false;
};

absl::StatusOr<DsparkForm> LoadDenseForm(const ModelSource& source, const DsparkConfig& dspark);
absl::StatusOr<DsparkForm> LoadHyperForm(const ModelSource& source, int block_size);

}  // namespace tandem
