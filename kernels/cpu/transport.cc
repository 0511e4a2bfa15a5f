// Collectives over a socket between each pair of ranks.

#include "kernels/transport.h"

#include <poll.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/context.h"

namespace tandem::cpu {
namespace {

// Ranks do equal work, so most waits are shorter than going to sleep and being woken.
constexpr std::chrono::microseconds kPeerSpinTime(100);
// How often a sleeper looks for an abort.
constexpr std::chrono::milliseconds kNap(50);
constexpr int kNapsForTheCause = 20;

std::span<std::byte> Bytes(Tensor values) {
  return std::as_writable_bytes(std::span(values.data, values.size()));
}

// What is still to be sent to one rank, and received from it.
struct Transfer {
  std::span<std::byte> out;
  std::span<std::byte> in;

  short events() const { return (out.empty() ? 0 : POLLOUT) | (in.empty() ? 0 : POLLIN); }

  // Moves what the rank's socket takes and gives at once. Returns false if it has gone.
  bool Advance(const TransportSetup& setup, int rank) {
    const auto drop = [](std::span<std::byte>& bytes, ssize_t moved) {
      if (moved > 0) bytes = bytes.subspan(moved);
      return moved > 0 || (moved < 0 && (errno == EAGAIN || errno == EINTR));
    };
    return (out.empty() || drop(out, setup.send(rank, out))) &&
           (in.empty() || drop(in, setup.receive(rank, in)));
  }
};

class SocketTransport : public Transport {
 public:
  SocketTransport(TransportSetup setup, std::vector<int> sockets)
      : setup_(std::move(setup)),
        sockets_(std::move(sockets)),
        transfers_(setup_.size),
        waits_(setup_.size) {}

  absl::Status AllGather(Tensor in, Tensor out) override {
    return Run([&](int rank) { return Transfer{Bytes(in), Bytes(out.Rows(rank, 1))}; });
  }

  absl::Status Gather(Tensor in, Tensor out) override {
    return Run([&](int rank) {
      return Transfer{Bytes(rank == 0 ? in : Tensor{}),
                      Bytes(setup_.rank == 0 ? out.Rows(rank, 1) : Tensor{})};
    });
  }

  absl::Status AllToAll(Tensor in, Tensor out) override {
    return Run(
        [&](int rank) { return Transfer{Bytes(in.Rows(rank, 1)), Bytes(out.Rows(rank, 1))}; });
  }

  void Abort() override { aborted_ = true; }

 private:
  absl::Status Run(absl::FunctionRef<Transfer(int rank)> plan) {
    for (int rank = 0; rank < setup_.size; ++rank) transfers_[rank] = plan(rank);
    const Transfer own = std::exchange(transfers_[setup_.rank], {});
    std::ranges::copy(own.out, own.in.begin());
    const absl::Status status = Complete();
    if (!status.ok()) {
      aborted_ = true;
      setup_.fail(status);
    }
    return status;
  }

  // The other rank may only have left a group that has failed. Word of the real cause is then on
  // its way, and must not be overtaken.
  absl::Status Broken(int rank) const {
    for (int nap = 0; nap < kNapsForTheCause && !aborted_; ++nap) std::this_thread::sleep_for(kNap);
    return absl::UnavailableError(absl::StrCat("the connection to rank ", rank, " broke"));
  }

  // Sends and receives side by side, so that no size of message can deadlock.
  absl::Status Complete() {
    const auto spin_end = std::chrono::steady_clock::now() + kPeerSpinTime;
    // Counted in naps, so that time in which this process was itself stopped does not count.
    std::chrono::milliseconds waited(0);
    while (!aborted_) {
      int awaited = -1;
      for (int rank = 0; rank < setup_.size; ++rank) {
        if (!transfers_[rank].Advance(setup_, rank)) return Broken(rank);
        const short events = transfers_[rank].events();
        waits_[rank] = {.fd = events == 0 ? -1 : sockets_[rank], .events = events};
        if (events != 0) awaited = rank;
      }
      if (awaited < 0) return absl::OkStatus();
      if (std::chrono::steady_clock::now() < spin_end) continue;
      if (poll(waits_.data(), waits_.size(), kNap.count()) == 0) waited += kNap;
      if (waited >= setup_.patience) {
        return absl::DeadlineExceededError(
            absl::StrCat("rank ", awaited, " kept a pass waiting for ", waited.count(), " ms"));
      }
    }
    return absl::UnavailableError("the group of ranks has ended");
  }

  const TransportSetup setup_;
  const std::vector<int> sockets_;
  std::vector<Transfer> transfers_;  // [ranks]
  std::vector<pollfd> waits_;        // [ranks]
  std::atomic<bool> aborted_ = false;
};

}  // namespace

absl::StatusOr<std::shared_ptr<Transport>> Connect(Context& /*context*/,
                                                   const TransportSetup& setup) {
  ASSIGN_OR_RETURN(std::vector<int> sockets, setup.open_sockets());
  return std::make_shared<SocketTransport>(setup, std::move(sockets));
}

}  // namespace tandem::cpu
