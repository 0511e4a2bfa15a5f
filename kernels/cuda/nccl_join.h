#pragma once

#include "kernels/cuda/context.h"
#include "kernels/cuda/nccl_library.h"
#include "kernels/transport.h"

namespace tandem::cuda {

// Forms NCCL's communicator for the group, within a time limit. It also makes all ranks plan their
// launches alike, by changing `context`.
absl::StatusOr<ncclComm_t> JoinRanks(const NcclLibrary& nccl, const TransportSetup& setup,
                                     Context& context);

}  // namespace tandem::cuda
