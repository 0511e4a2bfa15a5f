#include "kernels/cuda/card.h"

#include <cuda_runtime_api.h>

#include "absl/strings/str_cat.h"

namespace tandem::cuda {
namespace {

constexpr int kOldestArchitecture = 80;  // The first with bfloat16 tensor cores.

}  // namespace

absl::StatusOr<Card> Card::Find(int wanted) {
  int count = 0;
  cudaError_t result = cudaGetDeviceCount(&count);
  int driver = 0;  // 12080 if it runs CUDA up to 12.8, and 0 if there is none.
  if (cudaDriverGetVersion(&driver) != cudaSuccess) driver = 0;
  if (result == cudaErrorInsufficientDriver) {
    if (driver == 0) return absl::NotFoundError("there is no NVIDIA driver (libcuda.so.1)");
    return absl::FailedPreconditionError(
        absl::StrCat("the NVIDIA driver is for CUDA ", driver / 1000, ".", driver % 1000 / 10,
                     "; one for CUDA ", CUDART_VERSION / 1000, " is needed"));
  }
  if (result == cudaErrorNoDevice || (result == cudaSuccess && count == 0)) {
    return absl::NotFoundError("no GPU is visible (see CUDA_VISIBLE_DEVICES)");
  }
  cudaDeviceProp facts = {};
  if (result == cudaSuccess) result = cudaGetDeviceProperties(&facts, wanted % count);
  if (result != cudaSuccess) {
    return absl::FailedPreconditionError(
        absl::StrCat("CUDA cannot start: ", cudaGetErrorString(result)));
  }
  Card card = {.index = wanted % count,
               .name = facts.name,
               .architecture = 10 * facts.major + facts.minor,
               .multiprocessors = facts.multiProcessorCount,
               .max_shared_bytes = static_cast<int>(facts.sharedMemPerBlockOptin),
               .memory = facts.totalGlobalMem,
               .driver = driver};
  if (card.architecture < kOldestArchitecture) {
    return absl::FailedPreconditionError(absl::StrCat(card.name, " is sm_", card.architecture,
                                                      "; sm_", kOldestArchitecture,
                                                      " or later is needed"));
  }
  return card;
}

size_t Card::FreeMemory() const {
  size_t free = 0;
  size_t total = 0;
  const bool known =
      cudaSetDevice(index) == cudaSuccess && cudaMemGetInfo(&free, &total) == cudaSuccess;
  return known ? free : 0;
}

}  // namespace tandem::cuda
