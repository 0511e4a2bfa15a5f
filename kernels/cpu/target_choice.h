#pragma once

// Which of the vector targets that the kernels are compiled for is used. From AVX2 up they differ
// in speed alone.

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace tandem::cpu {

// Such as "avx2" or "avx3_zen4".
std::string TargetName();

// Only SSE2 does not, and so gives other bits than the rest.
bool FusesMultiplyAdd();

// Makes the process use the target of this name in place of the best that the processor has. Call
// it before any backend is made.
absl::Status UseTarget(std::string_view name);

}  // namespace tandem::cpu
