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
  // Stacks the parts' output features. Where they are quantised in different ways, each run of one
  // type is a product of its own, unless the options need them in one matrix.
  static absl::StatusOr<Linear> Load(WeightLoader& loader, const std::vector<Part>& parts,
                                     int inputs, bool bias, const MatrixOptions& options = {});

  int inputs() const { return runs_[0].shape().count * runs_[0].shape().columns; }
  int outputs() const { return outputs_; }
  Tensor operator()(Pass& pass, Tensor x) const { return Into(pass, x, pass.Take(outputs())); }
  // Writes `y`, and returns it.
  Tensor Into(const Pass& pass, Tensor x, Tensor y) const;

 private:
  struct Run {
    const MatrixShape& shape() const { return weights->shape(); }
    void Multiply(const Pass& pass, Tensor x, Tensor y) const;

    std::unique_ptr<Matrix> weights;
    Vector bias;
    int adaptable = -1;  // Its index among the model's adaptable products, if it is one.
  };

  std::vector<Run> runs_;
  int outputs_ = 0;
};

// The product that ends a sublayer. Each rank has computed a share of its inputs. The ranks join
// those, and each then computes a share of the outputs, so no sum crosses ranks.
class OutputLinear {
 public:
  static absl::StatusOr<OutputLinear> Load(WeightLoader& loader, const Communicator& ranks,
                                           const std::string& name, int outputs, int inputs,
                                           bool bias = false);

  // From this rank's columns of the input to its columns of the output.
  absl::StatusOr<Tensor> operator()(Pass& pass, Tensor own_inputs) const;

 private:
  Linear own_rows_;
};

}  // namespace tandem
