#include "kernels/cuda/transport.h"

namespace tandem::cuda {

absl::StatusOr<std::shared_ptr<Transport>> Connect(Context& /*context*/,
                                                   const TransportSetup& /*setup*/) {
  return absl::UnimplementedError("GPU ranks cannot be joined");
}

}  // namespace tandem::cuda
