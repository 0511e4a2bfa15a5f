#pragma once

#include <filesystem>
#include <memory>

#include "kernels/cuda_module.h"
#include "tests/status_helpers.h"

namespace tandem {

inline std::filesystem::path EmulatedModule() {
  const auto module = DefaultCudaModule().parent_path() / "../testlib/libtandem_cuda_emulated.so";
  return module.lexically_normal();
}

inline std::unique_ptr<Backend> OpenEmulator(const CudaOptions& options = {}) {
  return Must(OpenCudaDevice(EmulatedModule(), options)).backend;
}

}  // namespace tandem
