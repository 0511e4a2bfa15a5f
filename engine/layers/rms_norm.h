#pragma once

#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/pass.h"

namespace tandem {

struct RmsNorm {
  // `offset` is added to the stored weights, and the sums are multiplied by `factor`.
  static absl::StatusOr<RmsNorm> Load(WeightLoader& loader, const std::string& name, int size,
                                      float epsilon, float offset = 0, float factor = 1) {
    return FromTensor(loader, name + ".weight", size, epsilon, offset, factor);
  }
  // The same, with the name of the tensor and not of its module.
  static absl::StatusOr<RmsNorm> FromTensor(WeightLoader& loader, const std::string& name, int size,
                                            float epsilon, float offset, float factor) {
    ASSIGN_OR_RETURN(std::vector<float> values, loader.ReadFloats(name, {size}));
    for (float& value : values) value = (value + offset) * factor;
    ASSIGN_OR_RETURN(Vector weight, loader.MakeVector(values));
    return RmsNorm{std::move(weight), epsilon};
  }

  // Writes `y`, which may be `x`, and returns it.
  Tensor Into(const Pass& pass, Tensor x, Tensor y) const {
    pass.backend.RmsNorm(x, weight.values, epsilon, y);
    return y;
  }
  Tensor operator()(Pass& pass, Tensor x) const { return Into(pass, x, pass.Take(x.columns)); }

  Vector weight;
  float epsilon = 0;
};

}  // namespace tandem
