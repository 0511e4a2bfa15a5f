#pragma once

#include <nccl.h>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"

namespace tandem::cuda {

// The functions of NCCL that ranks use. A worker on one GPU never needs the library.
struct NcclLibrary {
  // Opens the libnccl.so.2 beside this module, or else the dynamic linker's, for good, and logs
  // which it is.
  static absl::StatusOr<NcclLibrary> Open();

  // What a call on `group` that returned `result` comes to. NCCL_COMM_BLOCKING=0 lets calls return
  // before they have finished; this waits for them, unless it is told to `give_up`.
  ncclResult_t Finish(ncclResult_t result, ncclComm_t group,
                      absl::FunctionRef<bool()> give_up) const;

  decltype(&ncclGetVersion) version = nullptr;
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
