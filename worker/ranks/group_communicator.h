#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "engine/parallel/communicator.h"
#include "worker/ranks/rank_group.h"

namespace tandem {

// In values. Neither changes a result.
struct CommunicatorSizes {
  // The most that a rank receives at once. More is moved in pieces.
  int buffer = 1 << 22;
  // Up to this many, one exchange of everything is quicker than two of a slice each.
  int small_sum = 1 << 15;
};

// Joins `backend` to those of the other ranks of `group`. Both must outlive the result.
absl::StatusOr<std::shared_ptr<Communicator>> NewGroupCommunicator(
    RankGroup& group, Backend& backend, const CommunicatorSizes& sizes = {});

}  // namespace tandem
