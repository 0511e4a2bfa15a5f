#include "kernels/cuda/context.h"

namespace tandem::cuda {

std::shared_ptr<ExpertOps> NewExpertOps(Context& /*context*/) { return nullptr; }

}  // namespace tandem::cuda
