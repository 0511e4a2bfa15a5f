#pragma once

#include <string>

#include "absl/status/status_macros.h"
#include "engine/layers/linear.h"

namespace tandem {

// down(silu(gate(x)) * up(x))
class GatedMlp {
 public:
  static absl::StatusOr<GatedMlp> Load(WeightLoader& loader, const Communicator& ranks,
                                       const std::string& name, int hidden, int width, bool bias) {
    ASSIGN_OR_RETURN(const Slice share, ranks.Share("intermediate_size", width));
    GatedMlp mlp;
    ASSIGN_OR_RETURN(
        mlp.gate_and_up_,
        Linear::Load(loader, {{name + ".gate_proj", share}, {name + ".up_proj", share}},
                     Slice::All(hidden), bias, /*gated=*/true));
    ASSIGN_OR_RETURN(
        mlp.down_, Linear::Load(loader, {{name + ".down_proj", Slice::All(hidden)}}, share, bias));
    return mlp;
  }

  int scratch_columns() const { return gate_and_up_.outputs() + down_.outputs(); }

  absl::Status AddTo(Tensor residual, Tensor x, Pass pass) const {
    const Tensor gated = gate_and_up_(pass, x);
    return down_.AddTo(residual, gated, pass);
  }

 private:
  Linear gate_and_up_;
  Linear down_;
};

}  // namespace tandem
