#include "worker/ranks/socket_transport.h"

#include <algorithm>
#include <span>
#include <utility>

#include "worker/ranks/transfers.h"

namespace tandem {
namespace {

class SocketTransport : public Transport {
 public:
  SocketTransport(Members members, std::unique_ptr<Peers> peers, Watchdog& watchdog,
                  std::chrono::milliseconds patience)
      : members_(std::move(members)), patience_(patience), transfers_(std::move(peers), watchdog) {}

  absl::Status AllGather(Tensor in, Tensor out) override {
    for (int peer = 0; peer < members_.size(); ++peer) {
      if (peer == members_.own) continue;
      Write(peer, in);
      Read(peer, out.Rows(peer, 1));
    }
    std::copy_n(in.data, in.size(), out.row(members_.own));
    return transfers_.Finish(patience_);
  }

  absl::Status Gather(Tensor in, Tensor out) override {
    if (members_.own > 0) return Send(in, 0);
    std::copy_n(in.data, in.size(), out.data);
    for (int peer = 1; peer < members_.size(); ++peer) Read(peer, out.Rows(peer, 1));
    return transfers_.Finish(patience_);
  }

  absl::Status Send(Tensor values, int to_rank) override {
    Write(to_rank, values);
    return transfers_.Finish(patience_);
  }

  absl::Status Receive(Tensor values, int from_rank) override {
    Read(from_rank, values);
    return transfers_.Finish(patience_);
  }

  void Abort() override { transfers_.Abort(); }

 private:
  static std::span<std::byte> BytesOf(Tensor values) {
    return std::as_writable_bytes(std::span(values.data, values.size()));
  }

  void Write(int peer, Tensor values) { transfers_.Write(members_.ranks[peer], BytesOf(values)); }
  void Read(int peer, Tensor values) { transfers_.Read(members_.ranks[peer], BytesOf(values)); }

  const Members members_;
  const std::chrono::milliseconds patience_;
  Transfers transfers_;
};

}  // namespace

std::shared_ptr<Transport> NewSocketTransport(Members members, std::unique_ptr<Peers> peers,
                                              Watchdog& watchdog,
                                              std::chrono::milliseconds patience) {
  return std::make_shared<SocketTransport>(std::move(members), std::move(peers), watchdog,
                                           patience);
}

}  // namespace tandem
