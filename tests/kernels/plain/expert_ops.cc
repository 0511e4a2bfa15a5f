#include "kernels/expert_ops.h"

#include "tests/kernels/plain/context.h"

namespace tandem::plain {

std::shared_ptr<ExpertOps> NewExpertOps(Context& /*context*/) {
  return std::make_shared<ExpertOps>();
}

}  // namespace tandem::plain
