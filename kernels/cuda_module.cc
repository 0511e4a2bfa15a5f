#include "kernels/cuda_module.h"

#include <dlfcn.h>

#include <string_view>
#include <system_error>

#include "absl/strings/str_cat.h"

namespace tandem {

std::filesystem::path DefaultCudaModule() {
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", error);
  return program.parent_path().parent_path() / "lib" / "libtandem_cuda.so";
}

absl::StatusOr<CudaDevice> OpenCudaDevice(const std::filesystem::path& module,
                                          const CudaOptions& options) {
  const auto refuse = [&](auto... reason) {
    return absl::NotFoundError(absl::StrCat(module.string(), reason...));
  };
  std::error_code error;
  if (!std::filesystem::exists(module, error)) {
    return refuse(" does not exist; TANDEM_CUDA=1 deploy/build makes the CUDA backend");
  }
  // A bare name would be looked for in the system's folders.
  void* library = dlopen(std::filesystem::absolute(module, error).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return refuse(" cannot be loaded: ", dlerror());
  const auto* entry = static_cast<const CudaModule*>(dlsym(library, "kTandemCudaModule"));
  if (entry == nullptr) return refuse(" is not Tandem's CUDA backend");
  if (entry->version != std::string_view(TANDEM_VERSION)) {
    return refuse(" is from Tandem ", entry->version, "; this is ", TANDEM_VERSION);
  }
  return entry->open(options);
}

}  // namespace tandem
