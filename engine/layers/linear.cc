#include "engine/layers/linear.h"

#include "absl/status/status_macros.h"

namespace tandem {
namespace {

std::vector<Part> WithSuffix(std::vector<Part> parts, const char* suffix) {
  for (Part& part : parts) part.name += suffix;
  return parts;
}

}  // namespace

absl::StatusOr<Linear> Linear::Load(WeightLoader& loader, const std::vector<Part>& parts,
                                    Slice inputs, bool bias, const MatrixOptions& options) {
  Linear linear;
  ASSIGN_OR_RETURN(linear.weights_,
                   loader.LoadMatrix(WithSuffix(parts, ".weight"), inputs, options));
  // Of the ranks whose results are summed, only the first adds the bias.
  if (bias && inputs.first == 0) {
    ASSIGN_OR_RETURN(linear.bias_, loader.LoadVector(WithSuffix(parts, ".bias")));
  }
  return linear;
}

Tensor Linear::operator()(Pass& pass, Tensor x) const {
  const Tensor y = pass.Take(outputs());
  pass.backend.MatMul(x, *weights_, bias_.values, y);
  return y;
}

}  // namespace tandem
