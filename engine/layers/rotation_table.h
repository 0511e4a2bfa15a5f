#pragma once

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/pass.h"
#include "engine/layers/rotary.h"
#include "kernels/ops/rotation.h"

namespace tandem {

// A Rotary's frequencies in the backend's memory, from which each pass works out its own angles.
class RotationTable {
 public:
  static absl::StatusOr<RotationTable> Load(WeightLoader& loader, const Rotary& rotary) {
    RotationTable table;
    ASSIGN_OR_RETURN(table.frequencies_, loader.MakeCommonVector(rotary.frequencies()));
    table.amplitude_ = rotary.amplitude();
    return table;
  }

  // [rows, 2 * frequencies]: the cosines, then the sines, at each row's position less `offset`.
  Tensor At(Pass& pass, int offset = 0) const { return Compute(pass, offset, /*backward=*/false); }
  // The rotation that undoes At(pass).
  Tensor Inverse(Pass& pass) const { return Compute(pass, /*offset=*/0, /*backward=*/true); }

 private:
  Tensor Compute(Pass& pass, int offset, bool backward) const {
    const Tensor rotation = pass.Take(2 * frequencies_.values.columns);
    pass.backend.Rotation({frequencies_.values, amplitude_, offset, backward}, rotation);
    return rotation;
  }

  Vector frequencies_;
  float amplitude_ = 1;
};

}  // namespace tandem
