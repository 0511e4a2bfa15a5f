#pragma once

// What the kernel that raises a ProgressCounter and the code that launches it agree on.

#include <cstdint>

namespace tandem::cuda {

struct ProgressParams {
  volatile uint64_t* count;  // Mapped host memory.
  uint64_t value;
};

const void* ProgressKernelAddress();

}  // namespace tandem::cuda
