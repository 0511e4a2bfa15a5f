#pragma once

#include <set>
#include <string>

#include "absl/crc/crc32c.h"
#include "kernels/backend.h"

namespace tandem {

// Raise these with every change that gives any request another bit on that kind of device, be it in
// a kernel, a layer or the draw. The recorded answers in tests/answers/ fail until that is done.
inline constexpr int kCpuArithmeticVersion = 1;
inline constexpr int kCudaArithmeticVersion = 3;

// Such as "cpu-bf16-weights_int8-math_1-probe_1f0c5d7e": the kind of device, the precision, that of
// the cache if it is FP8, the types of the matrices, the version of the arithmetic, and the hash of
// a probe's logits.
std::string NameNumericClass(const Backend& backend, const std::set<DType>& matrix_types,
                             bool fp8_cache, absl::crc32c_t probe);

}  // namespace tandem
