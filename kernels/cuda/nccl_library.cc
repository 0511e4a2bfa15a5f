#include "kernels/cuda/nccl_library.h"

#include <dlfcn.h>

#include <filesystem>
#include <thread>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"

namespace tandem::cuda {
namespace {

constexpr const char* kName = "libnccl.so.2";

// The shared library that holds `function`.
template <class Function>
std::filesystem::path FileOf(Function* function) {
  Dl_info library{};
  return dladdr(reinterpret_cast<void*>(function), &library) != 0 ? library.dli_fname : "";
}

std::filesystem::path Locate() {
  const std::filesystem::path module = FileOf(&Locate);
  if (module.empty()) return kName;
  const std::filesystem::path beside = module.parent_path() / kName;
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
  find("ncclGetVersion", library.version);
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
  int version = 0;  // 22903 for 2.29.3
  library.version(&version);
  LOG(INFO) << "loaded NCCL " << version / 10000 << "." << version / 100 % 100 << "."
            << version % 100 << " from " << FileOf(library.version).string();
  return library;
}

ncclResult_t NcclLibrary::Finish(ncclResult_t result, ncclComm_t group,
                                 absl::FunctionRef<bool()> give_up) const {
  while (result == ncclInProgress && !give_up()) {
    std::this_thread::yield();
    if (const ncclResult_t asked = async_error(group, &result); asked != ncclSuccess) return asked;
  }
  return result;
}

}  // namespace tandem::cuda
