#include "kernels/latent_ops.h"

#include "kernels/cpu/context.h"

namespace tandem::cpu {

std::shared_ptr<LatentOps> NewLatentOps(Context& /*context*/) {
  return std::make_shared<LatentOps>();
}

}  // namespace tandem::cpu
