#include "worker/ranks/socket_transport.h"

#include <algorithm>
#include <span>
#include <utility>

#include "worker/ranks/transfers.h"

namespace tandem {
namespace {

class SocketTransport : public Transport {
 public:
  SocketTransport(int rank, std::unique_ptr<Peers> peers, Watchdog& watchdog,
                  std::chrono::milliseconds patience)
      : rank_(rank),
        size_(peers->size()),
        patience_(patience),
        transfers_(std::move(peers), watchdog) {}

  absl::Status AllGather(Tensor in, Tensor out) override {
    for (int peer = 0; peer < size_; ++peer) Swap(peer, in, out.Rows(peer, 1));
    return transfers_.Finish(patience_);
  }

  absl::Status Gather(Tensor in, Tensor out) override {
    if (rank_ == 0) {
      std::copy_n(in.data, in.size(), out.data);
      for (int peer = 1; peer < size_; ++peer) transfers_.Read(peer, BytesOf(out.Rows(peer, 1)));
    } else {
      transfers_.Write(0, BytesOf(in));
    }
    return transfers_.Finish(patience_);
  }

  absl::Status AllToAll(Tensor in, Tensor out) override {
    for (int peer = 0; peer < size_; ++peer) Swap(peer, in.Rows(peer, 1), out.Rows(peer, 1));
    return transfers_.Finish(patience_);
  }

  void Abort() override { transfers_.Abort(); }

 private:
  static std::span<std::byte> BytesOf(Tensor values) {
    return std::as_writable_bytes(std::span(values.data, values.size()));
  }

  // Starts to send `ours` to `peer`, which may be this rank, and to receive `theirs` from it.
  void Swap(int peer, Tensor ours, Tensor theirs) {
    if (peer == rank_) {
      std::copy_n(ours.data, ours.size(), theirs.data);
    } else {
      transfers_.Write(peer, BytesOf(ours));
      transfers_.Read(peer, BytesOf(theirs));
    }
  }

  const int rank_;
  const int size_;
  const std::chrono::milliseconds patience_;
  Transfers transfers_;
};

}  // namespace

std::shared_ptr<Transport> NewSocketTransport(int rank, std::unique_ptr<Peers> peers,
                                              Watchdog& watchdog,
                                              std::chrono::milliseconds patience) {
  return std::make_shared<SocketTransport>(rank, std::move(peers), watchdog, patience);
}

}  // namespace tandem
