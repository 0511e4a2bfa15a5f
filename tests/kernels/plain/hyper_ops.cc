#include "kernels/hyper_ops.h"

#include "tests/kernels/plain/context.h"

namespace tandem::plain {

std::shared_ptr<HyperOps> NewHyperOps(Context& /*context*/) { return std::make_shared<HyperOps>(); }

}  // namespace tandem::plain
