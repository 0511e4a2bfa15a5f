#include "kernels/cuda/nccl_join.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace tandem::cuda {
namespace {

// Joining probes the topology and the network, which takes tens of seconds in a large group.
constexpr int kPatiencesToJoin = 2;

// What each rank tells the others before NCCL starts.
struct Introduction {
  ncclUniqueId id;  // Rank 0's is the group's.
  size_t workspace_bytes;
  int multiprocessors;
  int max_shared_bytes;
};

absl::Status CannotJoin(const NcclLibrary& nccl, ncclResult_t result) {
  return absl::UnavailableError(
      absl::StrCat("NCCL cannot join the ranks: ", nccl.error_string(result),
                   " (each rank needs a GPU of its own; see NCCL_DEBUG=WARN)"));
}

// NCCL wants a call captured in a graph on all ranks or on none. A rank captures a pass when its
// commands repeat, so unlike cards must all plan as the least of them does.
absl::StatusOr<ncclUniqueId> Introduce(const ncclUniqueId& id, const TransportSetup& setup,
                                       Context& context) {
  const Introduction own = {id, context.workspace.size(), context.multiprocessors,
                            context.max_shared_bytes};
  ASSIGN_OR_RETURN(const std::vector<std::string> texts,
                   setup.exchange({reinterpret_cast<const char*>(&own), sizeof(own)}));
  std::vector<Introduction> all(texts.size());
  for (size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].size() != sizeof(Introduction)) {
      return absl::InternalError(absl::StrCat("rank ", rank, " is out of step"));
    }
    Introduction& other = all[rank];
    std::memcpy(&other, texts[rank].data(), sizeof(other));
    context.multiprocessors = std::min(context.multiprocessors, other.multiprocessors);
    context.max_shared_bytes = std::min(context.max_shared_bytes, other.max_shared_bytes);
    context.workspace =
        context.workspace.first(std::min(context.workspace.size(), other.workspace_bytes));
  }
  return all[0].id;
}

}  // namespace

absl::StatusOr<ncclComm_t> JoinRanks(const NcclLibrary& nccl, const TransportSetup& setup,
                                     Context& context) {
  ncclUniqueId id{};
  if (setup.rank == 0) {
    if (const ncclResult_t result = nccl.unique_id(&id); result != ncclSuccess) {
      return CannotJoin(nccl, result);
    }
  }
  ASSIGN_OR_RETURN(id, Introduce(id, setup, context));

  // Nothing can interrupt ncclCommInitRank, so it gets a thread that may be left behind.
  const std::chrono::milliseconds limit = kPatiencesToJoin * setup.patience;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  std::packaged_task join(
      [nccl, id, deadline, size = setup.size, rank = setup.rank, gpu = context.stream.device()] {
        ncclComm_t group = nullptr;
        // NCCL takes the thread's current GPU.
        if (cudaSetDevice(gpu) != cudaSuccess) return std::pair(ncclUnhandledCudaError, group);
        const ncclResult_t started = nccl.init_rank(&group, size, id, rank);
        const auto too_late = [&] { return std::chrono::steady_clock::now() > deadline; };
        return std::pair(nccl.Finish(started, group, too_late), group);
      });
  auto joined = join.get_future();
  std::thread(std::move(join)).detach();
  if (joined.wait_until(deadline) == std::future_status::ready) {
    const auto [result, group] = joined.get();
    if (result == ncclSuccess) return group;
    if (result != ncclInProgress) return CannotJoin(nccl, result);
  }
  return absl::DeadlineExceededError(absl::StrCat(
      "NCCL has not joined the ranks in ", limit.count() / 1e3,
      " s. Set NCCL_SOCKET_IFNAME to the network interface by which they reach each other (see "
      "NCCL_DEBUG=INFO and --rank-timeout-seconds)"));
}

}  // namespace tandem::cuda
