// Runs the operation tests on the CUDA module that TANDEM_CUDA_MODULE names, or on the real one.

#include <cstdlib>

#include "kernels/cuda_module.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

Subject CudaSubject(const char* name, Precision precision) {
  const char* named = std::getenv("TANDEM_CUDA_MODULE");
  const std::filesystem::path module = named != nullptr ? named : DefaultCudaModule();
  return {.name = name,
          .precision = precision,
          .open = [=](int) { return Must(OpenCudaDevice(module, {precision})).backend; },
          .slow = module.filename() != DefaultCudaModule().filename() ||
                  std::getenv("TANDEM_TEST_SMALL") != nullptr,
          .split_operands = true};
}

INSTANTIATE_TEST_SUITE_P(Cuda, BackendTest,
                         testing::Values(CudaSubject("cuda_f32", Precision::kFloat32),
                                         CudaSubject("cuda_bf16", Precision::kBFloat16)),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tandem
