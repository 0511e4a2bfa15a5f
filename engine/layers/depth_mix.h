#pragma once

// Kimi K3's attention residuals: a sublayer reads a weighted mean of what each block of layers
// below it wrote, where a plain residual is their sum.

#include <string>

#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/pass.h"

namespace tandem {

// For each row of a pass, the sums of the finished blocks and the running sum. With one depth it is
// an ordinary residual.
class Depths {
 public:
  // Takes most * hidden columns. The first sum is left for the caller to fill.
  Depths(Pass& pass, int hidden, int most)
      : rows_(pass.scratch.rows), stack_{pass.Take(most * hidden).data, rows_, hidden} {}
  // An ordinary residual that lies in `sum`.
  explicit Depths(Tensor sum) : rows_(sum.rows), stack_(sum) {}

  Tensor stack() const { return stack_; }  // [depths * rows, hidden]
  Tensor sum() const { return stack_.Rows(stack_.rows - rows_, rows_); }
  // Finishes the running sum, and starts another at zero.
  void StartBlock(Backend& backend);
  // Makes room for one more sum, which is left for the caller to fill.
  void Deepen() { stack_.rows += rows_; }

 private:
  int rows_;
  Tensor stack_;
};

class DepthMix {
 public:
  // From the modules `name`_norm and `name`_proj.
  static absl::StatusOr<DepthMix> Load(WeightLoader& loader, const std::string& name, int hidden,
                                       float epsilon);

  Tensor operator()(Pass& pass, const Depths& depths) const;

 private:
  Vector query_;  // The product of the two modules' weights.
  float epsilon_ = 0;
};

}  // namespace tandem
