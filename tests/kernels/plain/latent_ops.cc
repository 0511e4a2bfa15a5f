#include "kernels/latent_ops.h"

#include "tests/kernels/plain/context.h"

namespace tandem::plain {

std::shared_ptr<LatentOps> NewLatentOps(Context& /*context*/) {
  return std::make_shared<LatentOps>();
}

}  // namespace tandem::plain
