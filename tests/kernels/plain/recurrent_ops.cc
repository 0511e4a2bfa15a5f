#include "kernels/recurrent_ops.h"

#include "tests/kernels/plain/context.h"

namespace tandem::plain {

std::shared_ptr<RecurrentOps> NewRecurrentOps(Context& /*context*/) {
  return std::make_shared<RecurrentOps>();
}

}  // namespace tandem::plain
