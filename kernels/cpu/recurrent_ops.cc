#include "kernels/recurrent_ops.h"

#include "kernels/cpu/context.h"

namespace tandem::cpu {

std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& /*context*/) {
  return std::make_shared<RecurrentOps>();
}

}  // namespace tandem::cpu
