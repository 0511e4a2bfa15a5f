#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/pass.h"

namespace tandem {

// y = x W^T + b. Names are those of modules: ".weight" and ".bias" are added.
class Linear {
 public:
  // Stacks the parts' output features.
  static absl::StatusOr<Linear> Load(WeightLoader& loader, const std::vector<Part>& parts,
                                     Slice inputs, bool bias, const MatrixOptions& options = {});

  int outputs() const { return weights_->shape().count * weights_->shape().outputs(); }
  Tensor operator()(Pass& pass, Tensor x) const;

 private:
  std::unique_ptr<Matrix> weights_;
  Vector bias_;
};

}  // namespace tandem
