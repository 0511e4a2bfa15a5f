#include "engine/layers/linear.h"

#include "absl/status/status_macros.h"
#include "engine/adapters/adaptable_product.h"

namespace tandem {
namespace {

std::vector<Part> WithSuffix(std::vector<Part> parts, const char* suffix) {
  for (Part& part : parts) part.name += suffix;
  return parts;
}

}  // namespace

absl::StatusOr<Linear> Linear::Load(WeightLoader& loader, const std::vector<Part>& parts,
                                    int inputs, bool bias, const MatrixOptions& options) {
  std::vector<std::vector<Part>> runs = {WithSuffix(parts, ".weight")};
  if (parts.size() > 1 && !options.gated && options.count == 1 && !options.transposed) {
    ASSIGN_OR_RETURN(runs, loader.CutByType(runs[0], inputs));
  }
  Linear linear;
  auto next = parts.begin();
  for (const std::vector<Part>& weights : runs) {
    const std::vector<Part> modules(next, next + weights.size());
    next += weights.size();
    Run& run = linear.runs_.emplace_back();
    ASSIGN_OR_RETURN(run.weights, loader.LoadMatrix(weights, inputs, options));
    if (bias) {
      ASSIGN_OR_RETURN(run.bias, loader.LoadVector(WithSuffix(modules, ".bias")));
    }
    if (options.adaptable && loader.adaptable() != nullptr) {
      run.adaptable = std::ssize(*loader.adaptable());
      loader.adaptable()->push_back(AdaptableProduct::Of(modules, inputs));
      loader.adaptable()->back().held = loader.holds();
    }
    linear.outputs_ += run.shape().count * run.shape().outputs();
  }
  return linear;
}

void Linear::Run::Multiply(const Pass& pass, Tensor x, Tensor y) const {
  if (pass.adapters != nullptr && adaptable >= 0) {
    pass.adapters->MatMul(adaptable, x, *weights, bias.values, y);
  } else {
    pass.backend.MatMul(x, *weights, bias.values, y);
  }
}

Tensor Linear::Into(const Pass& pass, Tensor x, Tensor y) const {
  if (runs_.size() == 1) {
    runs_[0].Multiply(pass, x, y);
    return y;
  }
  CHECK(!y.operand && x.rows <= pass.scratch.rows);
  // The products come one after another, so that a GPU can start them together.
  Pass own = pass;
  std::vector<Tensor> results;
  for (const Run& run : runs_) {
    results.push_back(own.Take(run.shape().rows).Rows(0, x.rows));
    run.Multiply(pass, x, results.back());
  }
  int first = 0;
  for (const Tensor result : results) {
    pass.backend.CopyColumns(result, 0, y, first, result.columns);
    first += result.columns;
  }
  return y;
}

absl::StatusOr<OutputLinear> OutputLinear::Load(WeightLoader& loader, const Communicator& ranks,
                                                const std::string& name, int outputs, int inputs,
                                                bool bias) {
  // Its errors go straight into the residual. With 4 bits here too, int4 is no better than Q4_0.
  const MatrixOptions options = {.for_int4 = DType::kInt5K, .adaptable = true};
  OutputLinear linear;
  ASSIGN_OR_RETURN(linear.own_rows_,
                   Linear::Load(loader, {{name, ranks.Cover(outputs)}}, inputs, bias, options));
  return linear;
}

absl::StatusOr<Tensor> OutputLinear::operator()(Pass& pass, Tensor own_inputs) const {
  ASSIGN_OR_RETURN(const Tensor inputs,
                   pass.Join(own_inputs, own_rows_.inputs(), /*as_operand=*/true));
  return own_rows_(pass, inputs);
}

}  // namespace tandem
