#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/parallel/communicator.h"

namespace tandem {

// What the engine needs of the processes that share a model, however they are connected. Every
// rank makes the same calls in the same order.
class ProcessGroup {
 public:
  virtual ~ProcessGroup() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;
  // Returns every rank's `value`, in rank order.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(std::string_view value) = 0;
  // Joins the ranks' backends, and is called once. The backend must outlive the group, and the
  // group the result.
  virtual absl::StatusOr<std::shared_ptr<Transport>> Connect(Backend& backend) = 0;
};

// Both count values, and neither changes a result.
struct CommunicatorSizes {
  // The most that a rank receives at once. More is moved in pieces.
  int buffer = 1 << 22;
  // Up to this many, one exchange of everything is quicker than two of a slice each.
  int small_sum = 1 << 15;
};

// A communicator whose all-reduce adds in rank order, so that a sum's bits do not depend on how
// many values are summed with it. `group` and `backend` must outlive the result.
absl::StatusOr<std::shared_ptr<Communicator>> NewGroupCommunicator(
    ProcessGroup& group, Backend& backend, const CommunicatorSizes& sizes = {});

}  // namespace tandem
