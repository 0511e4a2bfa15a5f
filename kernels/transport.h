#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem {

// Moves values between the backends of a group's ranks, in order with the backend's operations. It
// does no arithmetic, so it cannot change a bit. Every rank makes the same gathers with the same
// sizes, and `in` and `out` do not overlap. A failure is final, and is also reported to the group.
class Transport {
 public:
  virtual ~Transport() = default;

  // Row r of `out` becomes rank r's `in`. `out` is [ranks, in.size()].
  virtual absl::Status AllGather(Tensor in, Tensor out) = 0;
  // As AllGather, but only rank 0 gets `out`.
  virtual absl::Status Gather(Tensor in, Tensor out) = 0;
  // Between two ranks, outside any pass. Each Send meets the other rank's next Receive, which has
  // the same size, and may wait for it.
  virtual absl::Status Send(Tensor /*values*/, int /*to_rank*/) { return OnlyGathers(); }
  virtual absl::Status Receive(Tensor /*values*/, int /*from_rank*/) { return OnlyGathers(); }

  // Whether the first call of each kind and size may take long, and take memory, to connect ranks.
  virtual bool connects_on_first_use() const { return false; }

  // Ends every wait for another rank, now and later. What the backend computes from then on is
  // meaningless. Thread-safe.
  virtual void Abort() = 0;

 private:
  static absl::Status OnlyGathers() {
    return absl::UnimplementedError("this transport only gathers");
  }
};

// What a rank's group gives to Backend::Connect. Every rank makes the same calls in the same order.
struct TransportSetup {
  int rank = 0;
  int size = 1;
  // How long the other ranks may keep this one waiting within a pass.
  std::chrono::milliseconds patience{0};
  // Returns every rank's `value`, in rank order.
  std::function<absl::StatusOr<std::vector<std::string>>(std::string_view value)> exchange;
  // Makes the group's own transport, for a backend whose tensors are in host memory and whose
  // operations are complete when they return.
  std::function<absl::StatusOr<std::shared_ptr<Transport>>()> connect_host_transport;
  // Reports a failure from any thread. The group then calls Abort, from a thread of its own.
  std::function<void(const absl::Status&)> fail;
};

}  // namespace tandem
