#include "kernels/cuda/nccl_library.h"

#include <dlfcn.h>

#include <filesystem>

#include "absl/strings/str_cat.h"

namespace tandem::cuda {
namespace {

constexpr const char* kName = "libnccl.so.2";

std::filesystem::path Locate() {
  Dl_info module{};
  if (dladdr(reinterpret_cast<void*>(&Locate), &module) == 0) return kName;
  const auto beside = std::filesystem::path(module.dli_fname).replace_filename(kName);
  std::error_code unreadable;
  return std::filesystem::exists(beside, unreadable) ? beside : kName;
}

}  // namespace

absl::StatusOr<NcclLibrary> NcclLibrary::Open() {
  void* handle = dlopen(Locate().c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("GPU ranks need NCCL: ", dlerror(), " (add its folder to LD_LIBRARY_PATH)"));
  }
  absl::Status status;
  const auto find = [&]<class Function>(const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function != nullptr) return;
    status.Update(absl::FailedPreconditionError(absl::StrCat(kName, " has no ", name)));
  };
  NcclLibrary library;
  find("ncclGetErrorString", library.error_string);
  find("ncclGetUniqueId", library.unique_id);
  find("ncclCommInitRank", library.init_rank);
  find("ncclCommGetAsyncError", library.async_error);
  find("ncclCommAbort", library.abort);
  find("ncclAllGather", library.all_gather);
  find("ncclGroupStart", library.group_start);
  find("ncclGroupEnd", library.group_end);
  find("ncclSend", library.send);
  find("ncclRecv", library.receive);
  if (!status.ok()) return status;
  return library;
}

}  // namespace tandem::cuda
