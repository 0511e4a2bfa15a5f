#include "kernels/cuda/context.h"

namespace tandem::cuda {

std::shared_ptr<LatentOps> NewLatentOps(Context& /*context*/) { return nullptr; }

}  // namespace tandem::cuda
