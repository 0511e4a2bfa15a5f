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
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      transfers_.Write(peer, BytesOf(in));
      transfers_.Read(peer, BytesOf(out.Rows(peer, 1)));
    }
    std::copy_n(in.data, in.size(), out.row(rank_));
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

  void Abort() override { transfers_.Abort(); }

 private:
  static std::span<std::byte> BytesOf(Tensor values) {
    return std::as_writable_bytes(std::span(values.data, values.size()));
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
