#pragma once

// The child process of a check. A kernel that faults or hangs ruins its CUDA context, so the worker
// itself runs none that has not passed here.

#include <ostream>
#include <set>
#include <span>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "kernels/backend.h"
#include "kernels/fast_kernels.h"

namespace tandem {

// The child says this before each run, followed by the name of any fast kernel.
inline constexpr std::string_view kRunningLine = "running ";
// It ends with this, followed by a KernelReport in JSON, or else by the next and what went wrong.
inline constexpr std::string_view kReportLine = "report ";
inline constexpr std::string_view kErrorLine = "error ";

// Compares these kernels with the portable ones, byte for byte, on both sides of each tile's edge,
// and times them all.
absl::Status RunKernelTrials(Backend& backend, std::span<const Operation> operations, int most_rows,
                             const std::set<std::string>& kernels, std::ostream& parent);

}  // namespace tandem
