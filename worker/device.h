#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace tandem {

struct DeviceOptions {
  std::string device = "auto";  // auto, cpu or cuda
  Precision precision = Precision::kBFloat16;
  int threads = 0;  // On the CPU; 0 is one for each core.
  int gpu = 0;      // Among the visible ones, counting round if there are fewer.
  double gpu_memory_fraction = 0.9;
  std::string cuda_module;  // Empty is the one that was built with this program.
  std::filesystem::path device_files = "/dev";
  std::string vector_target;  // On the CPU; empty is the fastest.
  bool fp8_arithmetic = false;
  bool experimental_kernels = false;
};

struct OpenedDevice {
  std::shared_ptr<Backend> backend;
  bool is_gpu = false;
  std::string description;  // For people, such as "CPU (avx2 kernels, 4 threads)".
  std::string memory_pool;  // On the CPU, cpu::MemoryPool.
};

// Opens the backend that the options ask for, and logs which it is and why. "auto" takes the CPU
// only where there is no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides them all.
absl::StatusOr<OpenedDevice> OpenDevice(const DeviceOptions& options);

}  // namespace tandem
