#include "kernels/cuda/context.h"

namespace tandem::cuda {

std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& /*context*/) { return nullptr; }

}  // namespace tandem::cuda
