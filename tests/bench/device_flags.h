#pragma once

// The flags by which a benchmark program chooses its device. Include it in one file of each.

#include <chrono>
#include <string>

#include "absl/flags/flag.h"
#include "proto/runtime/files.h"
#include "tests/status_helpers.h"
#include "worker/device.h"
#include "worker/kernel_check/report.h"

// NOLINTBEGIN(misc-definitions-in-headers)
ABSL_FLAG(std::string, device, "cpu", "cpu or cuda");
ABSL_FLAG(std::string, cuda_module, "", "The CUDA backend's library, if not the usual one");
ABSL_FLAG(int, threads, 0, "On the CPU; 0 is one for each core");
ABSL_FLAG(std::string, kernel_report, "",
          "A verdict that a worker's check has cached. Without it a GPU uses no fast kernel");
ABSL_FLAG(bool, experimental_kernels, false, "As for the worker");
// NOLINTEND(misc-definitions-in-headers)

namespace tandem {

inline std::shared_ptr<Backend> OpenFlaggedDevice() {
  const bool experimental = absl::GetFlag(FLAGS_experimental_kernels);
  const OpenedDevice device = Must(OpenDevice({.device = absl::GetFlag(FLAGS_device),
                                               .threads = absl::GetFlag(FLAGS_threads),
                                               .cuda_module = absl::GetFlag(FLAGS_cuda_module),
                                               .experimental_kernels = experimental}));
  const std::string file = absl::GetFlag(FLAGS_kernel_report);
  if (FastKernels* fast = device.backend->fast_kernels(); fast != nullptr && !file.empty()) {
    fast->Use(Must(KernelReport::FromJson(Must(ReadTextFile(file)))).Choose(experimental));
  }
  return device.backend;
}

template <class Work>
double SecondsFor(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace tandem
