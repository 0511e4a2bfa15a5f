// Compiles the files of vector/ once for each vector target: foreach_target.h includes this file
// again and again. They are one unit because Highway's own headers take seconds for each target.

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vector_targets.cc"
#include <hwy/foreach_target.h>

// NOLINTBEGIN(bugprone-suspicious-include)
#include "kernels/cpu/vector/attention.cc"
#include "kernels/cpu/vector/hyper_kernels.cc"
#include "kernels/cpu/vector/latent_attention.cc"
#include "kernels/cpu/vector/latent_ops.cc"
#include "kernels/cpu/vector/latent_select.cc"
#include "kernels/cpu/vector/matmul.cc"
#include "kernels/cpu/vector/recurrent_ops.cc"
#include "kernels/cpu/vector/row_ops.cc"
#include "kernels/cpu/vector/row_scanner.cc"
// NOLINTEND(bugprone-suspicious-include)
