#include "worker/device.h"

#include <cstdlib>
#include <string_view>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/host.h"
#include "kernels/cpu/target_choice.h"
#include "kernels/cuda_module.h"

namespace tandem {
namespace {

bool AllGpusAreHidden() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return visible != nullptr && (*visible == '\0' || std::string_view(visible) == "-1");
}

// Each GPU has a file such as /dev/nvidia0, also in a container that lacks the driver's library.
bool HasGpuFile(const std::filesystem::path& folder) {
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    std::string_view number = name;
    if (absl::ConsumePrefix(&number, "nvidia") && !number.empty() &&
        absl::ascii_isdigit(number.front())) {
      return true;
    }
  }
  return false;
}

}  // namespace

absl::StatusOr<OpenedDevice> OpenDevice(const DeviceOptions& options) {
  if (options.device != "cpu") {
    const bool usual_module = options.cuda_module.empty();
    absl::StatusOr<CudaDevice> gpu = OpenCudaDevice(
        usual_module ? DefaultCudaModule() : std::filesystem::path(options.cuda_module),
        {options.precision, options.gpu, options.gpu_memory_fraction, options.fp8_arithmetic,
         /*dependent_launches=*/options.experimental_kernels});
    if (gpu.ok()) {
      LOG(INFO) << "--device " << options.device << " chose " << gpu->description;
      return OpenedDevice{std::move(gpu->backend), /*is_gpu=*/true, gpu->description};
    }
    if (absl::IsInvalidArgument(gpu.status())) return gpu.status();
    if (options.device == "cuda") {
      return absl::FailedPreconditionError(
          absl::StrCat("--device cuda has no usable GPU: ", gpu.status().message()));
    }
    const bool has_gpu = !absl::IsNotFound(gpu.status()) || HasGpuFile(options.device_files);
    if (has_gpu && !AllGpusAreHidden()) {
      return absl::FailedPreconditionError(absl::StrCat(
          "this machine has an NVIDIA GPU that cannot be used: ", gpu.status().message(),
          " (--device cpu serves without it)"));
    }
    // Why CUDA did not start matters only to someone who has named a module for it.
    const std::string_view usual_reason = AllGpusAreHidden() ? "CUDA_VISIBLE_DEVICES hides all GPUs"
                                                             : "this machine has no NVIDIA GPU";
    LOG(INFO) << "--device auto chose the CPU: "
              << (usual_module ? usual_reason : gpu.status().message());
  }
  if (options.fp8_arithmetic) {
    return absl::InvalidArgumentError("--fp8-arithmetic needs an sm_90 GPU, and this is the CPU");
  }
  if (!options.vector_target.empty()) {
    RETURN_IF_ERROR(cpu::UseTarget(options.vector_target));
  }
  LOG(INFO) << "the CPU's kernels are those for " << cpu::TargetName();
  const int threads = options.threads > 0 ? options.threads : cpu::AvailableCores();
  return OpenedDevice{NewCpuBackend(options.precision, threads), /*is_gpu=*/false,
                      absl::StrCat("CPU (", cpu::TargetName(), " kernels, ", threads,
                                   threads == 1 ? " thread)" : " threads)"),
                      cpu::MemoryPool()};
}

}  // namespace tandem
