#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/context.h"

namespace tandem::cuda {

// Both must outlive the result.
std::shared_ptr<AdapterOps> NewAdapterOps(Backend& backend, Context& context);

}  // namespace tandem::cuda
