// Runs the operation tests on the CUDA module that TANDEM_CUDA_MODULE names, or on the real one.

#include <cstdlib>

#include "kernels/cuda_module.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

// Variant 2 is the card as it is. The others plan for so small a one that the tests' small shapes
// reach the kernels for full cards.
CudaOptions Variant(Precision precision, int variant) {
  if (variant == 2) return {precision};
  return {.precision = precision,
          .multiprocessors = variant == 1 ? 1 : 2,
          .workspace_bytes = variant == 4 ? size_t{24} << 10 : size_t{32} << 20};
}

Subject CudaSubject(const char* name, Precision precision) {
  const char* named = std::getenv("TANDEM_CUDA_MODULE");
  const std::filesystem::path module = named != nullptr ? named : DefaultCudaModule();
  return {.name = name,
          .precision = precision,
          .open =
              [=](int variant) {
                return Must(OpenCudaDevice(module, Variant(precision, variant))).backend;
              },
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
