#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "worker/ranks/peers.h"
#include "worker/ranks/watchdog.h"

namespace tandem {

// Moves bytes or messages to and from several ranks at once, on the calling thread. No other thread
// has to wake, which matters since a pass waits for each transfer. Sending and receiving go on side
// by side, so no size of message can deadlock.
//
// Start at most one write and one read or receive for each rank, and then call Finish. What is
// given to those must stay valid until Finish returns. One thread at a time, except for Abort.
class Transfers {
 public:
  // Ranks do equal work, so most waits are short. A rank that sleeps through them wakes late and
  // then keeps the others waiting, which costs single-stream decoding over a tenth of its speed.
  // After a longer wait, such as a pipeline stage's, the next is slept through: other processes
  // would take a spinning core for busy, and interrupt the stage that has the work.
  static constexpr std::chrono::microseconds kSpinTime{2000};

  // `watchdog` must outlive this.
  Transfers(std::unique_ptr<Peers> peers, Watchdog& watchdog);

  void Write(int rank, std::span<const std::byte> bytes);
  void Read(int rank, std::span<std::byte> bytes);
  void Send(int rank, const v1::RankMessage& message);
  void Receive(int rank, v1::RankMessage& message);

  // Waits for all that was started. If `patience` is given, it gives up once no rank has made
  // progress for that long. Any failure ends the group, and the result is then the cause of its
  // end.
  absl::Status Finish(std::optional<std::chrono::milliseconds> patience = std::nullopt);
  // Likewise, but each rank's last so many messages may still be being sent.
  absl::Status FinishAllBut(int last_messages);

  // Whether the messages that were started are done or have failed, after at most `time`.
  bool ReadyWithin(std::chrono::milliseconds time);

  // Fails the Finish in progress and all later ones.
  void Abort() { peers_->loop.stop(); }

 private:
  struct DirectRead {
    int rank;
    std::span<std::byte> left;
  };

  bool aborted() const { return peers_->loop.stopped(); }
  // A rank with more unfinished transfers than may be left, if there is one.
  std::optional<int> AwaitedRank() const;
  bool waiting() const { return AwaitedRank() && broken_.empty() && !aborted(); }
  // Notes that a transfer with `rank` has started, and returns the callback for its end.
  RankConnection::Done Track(int rank);
  // Works on the transfers without sleeping: once, and then until `deadline`. Says whether the
  // first try finished them.
  bool SpinUntil(std::chrono::steady_clock::time_point deadline);
  absl::Status EndGroup(std::string_view why);

  const std::unique_ptr<Peers> peers_;
  Watchdog& watchdog_;
  // A pass makes four small transfers a layer, and the event loop would add microseconds to each.
  // So without TLS, Write and Read first try the socket directly, and give the loop only what is
  // left.
  std::vector<DirectRead> direct_reads_;
  std::vector<int> unfinished_;  // The rank of each transfer that the loop has in progress.
  int may_be_left_ = 0;          // Of those, for each rank.
  bool last_wait_was_long_ = false;
  std::string broken_;  // Says which connection broke, if one has.
};

}  // namespace tandem
