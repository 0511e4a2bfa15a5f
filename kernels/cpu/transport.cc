#include "kernels/cpu/context.h"

namespace tandem::cpu {

absl::StatusOr<std::shared_ptr<Transport>> Connect(Context& /*context*/,
                                                   const TransportSetup& /*setup*/) {
  return absl::UnimplementedError("CPU ranks cannot be joined");
}

}  // namespace tandem::cpu
