#include "worker/ranks/memory_transport.h"

#include <algorithm>
#include <atomic>
#include <span>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "worker/ranks/transfers.h"

namespace tandem {
namespace {

constexpr size_t kPieceValues = 16 << 10;
constexpr std::chrono::microseconds kShortestNap(50);
constexpr std::chrono::microseconds kLongestNap(2000);

// What one rank writes and all read. Piece n goes in half n % 2. A rank writes piece n + 2 only
// when all have published n + 1, which they do after reading n.
struct Outlet {
  alignas(64) uint64_t published;  // The number of pieces so far.
  alignas(64) float halves[2][kPieceValues];
};

class MemoryTransport : public Transport {
 public:
  MemoryTransport(Members members, std::unique_ptr<SharedMemory> memory, Watchdog& watchdog,
                  std::chrono::milliseconds patience)
      : members_(std::move(members)),
        memory_(std::move(memory)),
        outlets_(reinterpret_cast<Outlet*>(memory_->data()), members_.size()),
        watchdog_(watchdog),
        patience_(patience) {}

  absl::Status AllGather(Tensor in, Tensor out) override { return Run(in, out, /*reads=*/true); }
  absl::Status Gather(Tensor in, Tensor out) override { return Run(in, out, members_.own == 0); }
  void Abort() override { aborted_ = true; }

 private:
  absl::Status Run(Tensor in, Tensor out, bool reads) {
    if (aborted_) return EndGroup("its transport was aborted");
    for (size_t first = 0; first < in.size(); first += kPieceValues) {
      const size_t count = std::min(kPieceValues, in.size() - first);
      const size_t half = pieces_++ % 2;
      std::copy_n(in.data + first, count, outlets_[members_.own].halves[half]);
      std::atomic_ref(outlets_[members_.own].published).store(pieces_, std::memory_order_release);
      // Its own comes first, while the others' are on their way.
      for (size_t step = 0; step < outlets_.size(); ++step) {
        const int peer = (members_.own + step) % outlets_.size();
        RETURN_IF_ERROR(AwaitPiece(peer));
        if (reads) std::copy_n(outlets_[peer].halves[half], count, out.row(peer) + first);
      }
    }
    return absl::OkStatus();
  }

  absl::Status AwaitPiece(int peer) {
    const auto has_come = [&] {
      return std::atomic_ref(outlets_[peer].published).load(std::memory_order_acquire) >= pieces_;
    };
    if (has_come()) return absl::OkStatus();
    const auto deadline = std::chrono::steady_clock::now() + Transfers::kSpinTime;
    // The rank that we wait for may need this very core.
    while (!has_come() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    // Patience is used up by naps and not by the clock, so a pause of this process costs only one.
    std::chrono::microseconds slept(0);
    while (!has_come()) {
      if (aborted_) return EndGroup("its transport was aborted");
      if (slept >= patience_) {
        return EndGroup(absl::StrCat("rank ", members_.ranks[peer], " kept a pass waiting for ",
                                     patience_.count(), " ms"));
      }
      const std::chrono::microseconds nap = std::clamp(slept / 8, kShortestNap, kLongestNap);
      std::this_thread::sleep_for(nap);
      slept += nap;
    }
    return absl::OkStatus();
  }

  absl::Status EndGroup(std::string_view why) {
    Abort();
    watchdog_.Fail(why);
    return watchdog_.status();
  }

  const Members members_;
  const std::unique_ptr<SharedMemory> memory_;
  const std::span<Outlet> outlets_;  // By rank.
  Watchdog& watchdog_;
  const std::chrono::milliseconds patience_;
  uint64_t pieces_ = 0;  // That this rank has published.
  std::atomic<bool> aborted_ = false;
};

}  // namespace

size_t MemoryTransportBytes(int ranks) { return sizeof(Outlet) * ranks; }

std::shared_ptr<Transport> NewMemoryTransport(Members members, std::unique_ptr<SharedMemory> memory,
                                              Watchdog& watchdog,
                                              std::chrono::milliseconds patience) {
  return std::make_shared<MemoryTransport>(std::move(members), std::move(memory), watchdog,
                                           patience);
}

}  // namespace tandem
