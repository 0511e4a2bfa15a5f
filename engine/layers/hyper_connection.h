#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/pass.h"
#include "kernels/ops/hyper_connections.h"

namespace tandem {

// Starts every stream as a copy of `x`.
void FillStreams(Backend& backend, Tensor x, Tensor streams);

// Joins a sublayer to the residual, which is several streams wide: [rows, streams * hidden].
class HyperConnection {
 public:
  enum class Role {
    kSite,  // Around a sublayer.
    kExit,  // After the last layer, where nothing comes back.
  };

  struct Collapsed {
    Tensor x;       // [rows, hidden]
    Tensor routes;  // For HyperOps::Expand; empty at the exit.
  };

  // The tensors are `prefix` followed by "fn", "base" and "scale". They fill in `mixing`.
  static absl::StatusOr<HyperConnection> Load(WeightLoader& loader, const std::string& prefix,
                                              const StreamMixing& mixing, int hidden, Role role);

  Collapsed Collapse(Pass& pass, Tensor streams) const;

 private:
  int product_columns() const { return projection_->shape().count * projection_->shape().rows; }

  StreamMixing mixing_;
  int hidden_ = 0;
  int route_columns_ = 0;
  std::unique_ptr<Matrix> projection_;
  Vector base_;
  Vector scale_;
};

}  // namespace tandem
