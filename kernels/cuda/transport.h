#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/context.h"

namespace tandem::cuda {

// Backend::Connect, through NCCL.
absl::StatusOr<std::shared_ptr<Transport>> Connect(Context& context, const TransportSetup& setup);

}  // namespace tandem::cuda
