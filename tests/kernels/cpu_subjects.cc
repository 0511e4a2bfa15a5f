// Runs the operation tests on each vector target that this processor has.

#include <hwy/targets.h>

#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/harness.h"

namespace tandem {
namespace {

std::vector<Subject> CpuSubjects() {
  std::vector<Subject> subjects;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    for (const Precision precision : {Precision::kFloat32, Precision::kBFloat16}) {
      const std::string suffix = precision == Precision::kFloat32 ? "_f32" : "_bf16";
      subjects.push_back({hwy::TargetName(target) + suffix, precision, [=](int threads) {
                            hwy::SetSupportedTargetsForTest(target);
                            return NewCpuBackend(precision, threads);
                          }});
    }
  }
  return subjects;
}

INSTANTIATE_TEST_SUITE_P(Cpu, BackendTest, testing::ValuesIn(CpuSubjects()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tandem
