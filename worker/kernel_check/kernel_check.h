#pragma once

// Decides which fast kernels a worker uses, from a check in a child process or from the cached
// verdict of an earlier one.

#include <chrono>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/kernel_check/report.h"

namespace tandem {

// These make the program a check's child. They give the kernels, with commas, and the most rows.
inline constexpr const char* kCheckKernelsFlag = "--check-kernels";
inline constexpr const char* kCheckRowsFlag = "--check-rows";

struct KernelCheckOptions {
  std::vector<Operation> operations;
  int most_rows = 0;
  // This program's, from which the child opens the same device and finds the same operations.
  std::vector<std::string> arguments;
  std::filesystem::path module;     // The backend's library.
  std::chrono::seconds deadline{};  // For any one run of a kernel.
  bool with_experimental = false;   // Whether those kernels are checked too.
  bool use_cache = true;
};

// A report without verdicts if the backend has no fast kernel for these operations. An error means
// that the check could not be made, which says nothing of any kernel.
absl::StatusOr<KernelReport> CheckKernels(Backend& backend, const KernelCheckOptions& options);

// Has the backend use the fastest kernels that pass, and logs those that do not. Returns how many
// were dropped.
int ChooseKernels(Backend& backend, const KernelCheckOptions& options);

// In Prometheus's text format.
std::string KernelMetrics(int dropped);

// What --self-check tries without a model: the shapes of Qwen3-8B and Qwen3-30B-A3B.
std::vector<Operation> TypicalOperations(DType type, bool fp8_cache);

}  // namespace tandem
