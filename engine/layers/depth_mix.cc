#include "engine/layers/depth_mix.h"

#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/ops/delta_attention.h"

namespace tandem {

void Depths::StartBlock(Backend& backend) {
  Deepen();
  backend.recurrent().Clear(sum());
}

absl::StatusOr<DepthMix> DepthMix::Load(WeightLoader& loader, const std::string& name, int hidden,
                                        float epsilon) {
  ASSIGN_OR_RETURN(const std::vector<float> norm,
                   loader.ReadFloats(name + "_norm.weight", {hidden}));
  ASSIGN_OR_RETURN(std::vector<float> query, loader.ReadFloats(name + "_proj.weight", {1, hidden}));
  for (int i = 0; i < hidden; ++i) query[i] *= norm[i];
  DepthMix mix;
  mix.epsilon_ = epsilon;
  ASSIGN_OR_RETURN(mix.query_, loader.MakeVector(query));
  return mix;
}

Tensor DepthMix::operator()(Pass& pass, const Depths& depths) const {
  const Tensor mixed = pass.Take(depths.stack().columns);
  pass.backend.recurrent().MixDepths(depths.stack(), query_.values, epsilon_, mixed);
  return mixed;
}

}  // namespace tandem
