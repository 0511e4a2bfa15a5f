#pragma once

#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/pass.h"

namespace tandem {

struct RmsNorm {
  // `offset` is added to the stored weights.
  static absl::StatusOr<RmsNorm> Load(WeightLoader& loader, const std::string& name, int size,
                                      float epsilon, float offset = 0) {
    ASSIGN_OR_RETURN(std::vector<float> values, loader.ReadFloats(name + ".weight", {size}));
    for (float& value : values) value += offset;
    ASSIGN_OR_RETURN(Vector weight, loader.MakeVector(values));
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
