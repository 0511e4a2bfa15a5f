#pragma once

// Marks an inline function that GPU kernels call too, so that both sides share its bits.
#ifdef __CUDACC__
#define TANDEM_HOST_DEVICE __host__ __device__
#else
#define TANDEM_HOST_DEVICE
#endif
