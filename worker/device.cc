#include "worker/device.h"

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda_module.h"

namespace tandem {

absl::StatusOr<OpenedDevice> OpenDevice(const DeviceOptions& options) {
  if (options.device != "cpu") {
    const bool usual_module = options.cuda_module.empty();
    absl::StatusOr<CudaDevice> gpu = OpenCudaDevice(
        usual_module ? DefaultCudaModule() : std::filesystem::path(options.cuda_module),
        {options.precision, options.gpu, options.gpu_memory_fraction});
    if (gpu.ok()) {
      LOG(INFO) << "--device " << options.device << " chose " << gpu->description;
      return OpenedDevice{std::move(gpu->backend), /*is_gpu=*/true};
    }
    if (options.device == "cuda") {
      return absl::FailedPreconditionError(
          absl::StrCat("--device cuda has no usable GPU: ", gpu.status().message()));
    }
    LOG(INFO) << "--device auto chose the CPU: " << gpu.status().message();
  }
  return OpenedDevice{NewCpuBackend(options.precision, options.threads)};
}

}  // namespace tandem
