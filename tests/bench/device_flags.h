#pragma once

// The flags by which a benchmark program chooses its device. Include it in one file of each.

#include <chrono>
#include <string>

#include "absl/flags/flag.h"
#include "tests/status_helpers.h"
#include "worker/device.h"

// NOLINTBEGIN(misc-definitions-in-headers)
ABSL_FLAG(std::string, device, "cpu", "cpu or cuda");
ABSL_FLAG(std::string, cuda_module, "", "The CUDA backend's library, if not the usual one");
ABSL_FLAG(int, threads, 0, "On the CPU; 0 is one for each core");
// NOLINTEND(misc-definitions-in-headers)

namespace tandem {

inline std::shared_ptr<Backend> OpenFlaggedDevice() {
  return Must(OpenDevice({.device = absl::GetFlag(FLAGS_device),
                          .threads = absl::GetFlag(FLAGS_threads),
                          .cuda_module = absl::GetFlag(FLAGS_cuda_module)}))
      .backend;
}

template <class Work>
double SecondsFor(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace tandem
