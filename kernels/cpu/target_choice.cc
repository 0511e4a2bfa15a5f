#include "kernels/cpu/target_choice.h"

#include <hwy/targets.h>

#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/cpu/matmul.h"

namespace tandem::cpu {
namespace {

std::string NameOf(int64_t target) { return absl::AsciiStrToLower(hwy::TargetName(target)); }

}  // namespace

std::string TargetName() { return NameOf(DispatchedTarget()); }

// Highway gives better targets lower bits.
bool FusesMultiplyAdd() { return DispatchedTarget() <= HWY_AVX2; }

absl::Status UseTarget(std::string_view name) {
  std::vector<std::string> names;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    if (names.emplace_back(NameOf(target)) != name) continue;
    hwy::DisableTargets(target - 1);
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "--vector-target is \"", name, "\"; this processor has ", absl::StrJoin(names, ", ")));
}

}  // namespace tandem::cpu
