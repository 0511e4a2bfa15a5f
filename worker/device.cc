#include "worker/device.h"

#include "kernels/cpu/cpu_backend.h"

namespace tandem {

absl::StatusOr<OpenedDevice> OpenDevice(const DeviceOptions& options) {
  if (options.device == "cuda") {
    return absl::UnimplementedError("--device cuda: this build has only the CPU backend");
  }
  return OpenedDevice{NewCpuBackend(options.precision, options.threads)};
}

}  // namespace tandem
