#pragma once

#include <string>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/pass.h"

namespace tandem {

struct RmsNorm {
  static absl::StatusOr<RmsNorm> Load(WeightLoader& loader, const std::string& name, int size,
                                      float epsilon) {
    ASSIGN_OR_RETURN(Vector weight, loader.LoadVector({{name + ".weight", Slice::All(size)}}));
    return RmsNorm{std::move(weight), epsilon};
  }

  Tensor operator()(Pass& pass, Tensor x) const {
    const Tensor y = pass.Take(x.columns);
    pass.backend.RmsNorm(x, weight.values, epsilon, y);
    return y;
  }

  Vector weight;
  float epsilon = 0;
};

}  // namespace tandem
