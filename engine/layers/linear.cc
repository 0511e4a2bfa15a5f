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
                                    int inputs, bool bias, const MatrixOptions& options) {
  Linear linear;
  ASSIGN_OR_RETURN(linear.weights_,
                   loader.LoadMatrix(WithSuffix(parts, ".weight"), inputs, options));
  if (bias) {
    ASSIGN_OR_RETURN(linear.bias_, loader.LoadVector(WithSuffix(parts, ".bias")));
  }
  return linear;
}

Tensor Linear::Into(const Pass& pass, Tensor x, Tensor y) const {
  pass.backend.MatMul(x, *weights_, bias_.values, y);
  return y;
}

absl::StatusOr<OutputLinear> OutputLinear::Load(WeightLoader& loader, const Communicator& ranks,
                                                const std::string& name, int outputs, int inputs,
                                                bool bias) {
  OutputLinear linear;
  ASSIGN_OR_RETURN(linear.own_rows_,
                   Linear::Load(loader, {{name, ranks.Cover(outputs)}}, inputs, bias));
  return linear;
}

absl::StatusOr<Tensor> OutputLinear::operator()(Pass& pass, Tensor own_inputs) const {
  ASSIGN_OR_RETURN(const Tensor inputs,
                   pass.Join(own_inputs, own_rows_.inputs(), /*as_operand=*/true));
  return own_rows_(pass, inputs);
}

}  // namespace tandem
