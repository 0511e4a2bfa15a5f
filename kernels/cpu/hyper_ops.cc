#include "kernels/hyper_ops.h"

#include "kernels/cpu/context.h"

namespace tandem::cpu {

std::shared_ptr<HyperOps> NewHyperOps(Context& /*context*/) { return std::make_shared<HyperOps>(); }

}  // namespace tandem::cpu
