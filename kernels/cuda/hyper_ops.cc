#include "kernels/cuda/context.h"

namespace tandem::cuda {

std::shared_ptr<HyperOps> NewHyperOps(Context& /*context*/) { return nullptr; }

}  // namespace tandem::cuda
