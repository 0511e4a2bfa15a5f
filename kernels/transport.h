#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/tensor.h"

namespace tandem {

// What a rank's group lends to Backend::Connect. Every rank makes the same calls in the same order.
struct TransportSetup {
  int rank = 0;
  int size = 1;
  // How long the other ranks may keep this one waiting within a pass.
  std::chrono::milliseconds patience{0};
  // Every rank's `value`, in rank order.
  std::function<absl::StatusOr<std::vector<std::string>>(std::string_view value)> exchange;
  // A non-blocking stream socket to each rank, and -1 for this one. The group keeps them open.
  std::function<absl::StatusOr<std::vector<int>>()> open_sockets;
  // As send and recv on a rank's socket, but through TLS if the group has that.
  std::function<ssize_t(int rank, std::span<const std::byte>)> send;
  std::function<ssize_t(int rank, std::span<std::byte>)> receive;
  // Reports a failure from any thread. The group then calls Abort, from a thread of its own.
  std::function<void(const absl::Status&)> fail;
};

// Moves values between the backends of a group's ranks, in order with the backend's operations. It
// does no arithmetic, so it cannot change a bit. Every rank makes the same calls with the same
// sizes, and `in` and `out` do not overlap. Each failure is final, and also goes to the group.
class Transport {
 public:
  virtual ~Transport() = default;

  // Row r of `out` becomes rank r's `in`. `out` is [ranks, in.size()].
  virtual absl::Status AllGather(Tensor in, Tensor out) = 0;
  // AllGather for the first rank alone.
  virtual absl::Status Gather(Tensor in, Tensor out) = 0;
  // Row r of `out` becomes the row that rank r's `in` has for this rank. Both are [ranks, any].
  virtual absl::Status AllToAll(Tensor in, Tensor out) = 0;

  // Whether the first call of each kind and size may take long, and take memory, to connect ranks.
  virtual bool connects_on_first_use() const { return false; }

  // Ends whatever waits for another rank, now and later. What the backend computes from then on is
  // meaningless. Thread-safe.
  virtual void Abort() = 0;
};

}  // namespace tandem
