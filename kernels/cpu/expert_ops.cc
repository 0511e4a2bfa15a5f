#include "kernels/expert_ops.h"

#include "kernels/cpu/context.h"

namespace tandem::cpu {

std::shared_ptr<ExpertOps> NewExpertOps(Context& /*context*/) {
  return std::make_shared<ExpertOps>();
}

}  // namespace tandem::cpu
