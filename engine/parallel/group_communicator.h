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
  virtual int stages() const = 0;  // It divides the size; see StageOfRank.
  // Returns every rank's `value`, in rank order.
  virtual absl::StatusOr<std::vector<std::string>> Exchange(std::string_view value) = 0;
  // These join the backends of some ranks, and each is called at most once. The backend must
  // outlive the group, and the group the result. The first joins the ranks of this one's stage. The
  // second joins those that have this one's place in their stages, from the last stage to the
  // first.
  virtual absl::StatusOr<std::shared_ptr<Transport>> ConnectStage(Backend& backend) = 0;
  virtual absl::StatusOr<std::shared_ptr<Transport>> ConnectPipeline(Backend& backend) = 0;
};

// `buffer` is the most values that a rank receives at once; more are moved in pieces. `group` and
// `backend` must outlive the result.
absl::StatusOr<std::shared_ptr<Communicator>> NewGroupCommunicator(ProcessGroup& group,
                                                                   Backend& backend,
                                                                   int buffer = 1 << 22);

}  // namespace tandem
