// Compiles the files of vector/ once for each vector target: foreach_target.h includes this file
// again and again. They are one unit because Highway's own headers take seconds for each target.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vector_targets.cc"
#include <hwy/foreach_target.h>

// Only products gain from VNNI and bfloat16 instructions. For all other kernels, the two targets
// that have them take plain AVX-512's code, which saves compiling it twice more.
#if HWY_ONCE
namespace tandem::cpu {
namespace N_AVX3 {}
namespace N_AVX3_DL {
using namespace N_AVX3;  // NOLINT(google-build-using-namespace)
}
namespace N_AVX3_ZEN4 {
using namespace N_AVX3;  // NOLINT(google-build-using-namespace)
}
}  // namespace tandem::cpu
#endif

// NOLINTBEGIN(bugprone-suspicious-include)
#include "kernels/cpu/vector/matmul.cc"
#if HWY_ONCE || (HWY_TARGET != HWY_AVX3_DL && HWY_TARGET != HWY_AVX3_ZEN4)
#include "kernels/cpu/vector/attention.cc"
#include "kernels/cpu/vector/hyper_kernels.cc"
#include "kernels/cpu/vector/latent_attention.cc"
#include "kernels/cpu/vector/latent_ops.cc"
#include "kernels/cpu/vector/latent_select.cc"
#include "kernels/cpu/vector/low_rank.cc"
#include "kernels/cpu/vector/recurrent_ops.cc"
#include "kernels/cpu/vector/row_ops.cc"
#include "kernels/cpu/vector/row_scanner.cc"
#endif
// NOLINTEND(bugprone-suspicious-include)
