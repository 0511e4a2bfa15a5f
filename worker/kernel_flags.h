#pragma once

// The flags that concern a GPU's fast kernels, and what a worker does for them.

#include <chrono>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/load.h"
#include "proto/runtime/flags.h"
#include "worker/device.h"
#include "worker/kernel_check/kernel_check.h"

namespace tandem {

struct KernelFlags {
  void Declare(CLI::App& app, DeviceOptions& device);

  // Whether the program only checks kernels, and does not serve.
  bool only_checks() const { return self_check || !child_kernels.empty(); }

  // For a model's `operations`, or for typical ones if there are none.
  absl::StatusOr<KernelCheckOptions> CheckOptions(const DeviceOptions& device, Backend& backend,
                                                  std::vector<Operation> operations,
                                                  const LoadOptions& load) const;
  // Prints the table for --self-check, or does a child's part. It fails if a kernel has.
  absl::Status OnlyCheck(const OpenedDevice& device, const KernelCheckOptions& options,
                         bool with_experimental) const;

  bool self_check = false;
  std::chrono::seconds deadline{30};
  std::vector<std::string> child_kernels;
  int child_rows = 1;
  std::vector<std::string> arguments;  // All of the program's.
};

}  // namespace tandem
