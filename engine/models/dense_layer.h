#pragma once

#include <string>
#include <variant>

#include "engine/layers/gated_mlp.h"
#include "engine/models/dense_config.h"

namespace tandem {

struct DenseLayer {
  static absl::StatusOr<DenseLayer> Load(const DenseConfig& config, const std::string& name,
                                         int index, size_t page_offset, WeightLoader& loader,
                                         const Communicator& ranks);

  // Beside the outputs of the two norms.
  int scratch_columns() const;
  absl::Status Forward(Tensor residual, Tensor rotation, Pass pass) const;

  RmsNorm attention_norm;
  Attention attention;
  RmsNorm mlp_norm;
  std::variant<GatedMlp, Experts> mlp;
};

}  // namespace tandem
