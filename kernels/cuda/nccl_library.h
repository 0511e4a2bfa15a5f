#pragma once

#include <nccl.h>

#include "absl/status/statusor.h"

namespace tandem::cuda {

// The functions of NCCL that ranks use. A worker on one GPU never needs the library.
struct NcclLibrary {
  // Opens the libnccl.so.2 beside this module, or else the dynamic linker's, for good.
  static absl::StatusOr<NcclLibrary> Open();

  decltype(&ncclGetErrorString) error_string = nullptr;
  decltype(&ncclGetUniqueId) unique_id = nullptr;
  decltype(&ncclCommInitRank) init_rank = nullptr;
  decltype(&ncclCommGetAsyncError) async_error = nullptr;
  decltype(&ncclCommAbort) abort = nullptr;
  decltype(&ncclAllGather) all_gather = nullptr;
  decltype(&ncclGroupStart) group_start = nullptr;
  decltype(&ncclGroupEnd) group_end = nullptr;
  decltype(&ncclSend) send = nullptr;
  decltype(&ncclRecv) receive = nullptr;
};

}  // namespace tandem::cuda
