#pragma once

// What a check of a card's fast kernels has found, and the choices that follow from it.

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/fast_kernels.h"

namespace tandem {

struct KernelVerdict {
  bool experimental = false;
  std::string failure;  // Empty if the kernel has passed.
};

struct KernelTiming {
  std::string operation;
  int rows = 0;
  std::string kernel;  // Empty for the portable one.
  double microseconds = 0;
};

struct KernelReport {
  static absl::StatusOr<KernelReport> FromJson(std::string_view text);
  std::string ToJson() const;

  int dropped() const;
  // The fastest kernel that has passed, for all the rows up to each number that was timed.
  KernelChoices Choose(bool with_experimental) const;
  // In Markdown.
  std::string Table(bool with_experimental) const;

  std::string platform;
  std::map<std::string, KernelVerdict> verdicts;
  std::vector<KernelTiming> timings;
};

}  // namespace tandem
