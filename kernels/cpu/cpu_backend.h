#pragma once

#include <memory>

#include "kernels/backend.h"

namespace tandem {

// A backend on the widest vectors that this processor has. 0 threads means one for each core.
std::unique_ptr<Backend> NewCpuBackend(Precision precision, int threads);

}  // namespace tandem
