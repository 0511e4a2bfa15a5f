#pragma once

// The CUDA backend is a library that is loaded at run time, so that one build of the programs runs
// with and without it.

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace tandem {

struct CudaOptions {
  Precision precision = Precision::kBFloat16;
  int gpu = 0;  // Among the visible ones, counting round if there are fewer.
  // Backend::FreeMemory counts only what keeps the card's use, by any process, within this share.
  double memory_fraction = 0.9;
  // Multiplies block-scaled FP8 weights by inputs that are rounded to FP8 too. It needs sm_90, and
  // makes a numeric class of its own.
  bool fp8_arithmetic = false;
  // Lets a product fetch its first weights while the kernel before it runs, from sm_90 on.
  bool dependent_launches = false;
  // For tests, which must reach every kernel on any card. Launches are planned for these in place
  // of the card's own, unless they are 0. Neither changes a bit.
  int multiprocessors = 0;
  size_t workspace_bytes = 0;
};

struct CudaDevice {
  std::unique_ptr<Backend> backend;
  std::string description;
};

// What the library exports as kTandemCudaModule.
struct CudaModule {
  const char* version;  // Must be the program's.
  absl::StatusOr<CudaDevice> (*open)(const CudaOptions& options);
};

// Where the build puts the library: ../lib/libtandem_cuda.so from the running program.
std::filesystem::path DefaultCudaModule();

// Loads the library for good and opens a GPU, or says why that cannot be done. The error is
// NotFound unless CUDA has given a sign that there is a GPU.
absl::StatusOr<CudaDevice> OpenCudaDevice(const std::filesystem::path& module,
                                          const CudaOptions& options);

}  // namespace tandem
