#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "worker/ranks/link.h"

namespace tandem {

// One process's place among the ranks of a replica. The first rank, the leader, has a link to each
// of the others. A thread of the group's own sends heartbeats and listens for them, so a rank that
// is merely busy never looks lost. The first failure on any rank ends the group on all, for good.
class RankGroup {
 public:
  // `links` is indexed by rank. A rank that is silent for `timeout` is lost.
  RankGroup(int rank, std::vector<Link> links, std::chrono::milliseconds timeout,
            std::shared_ptr<const TlsIdentity> tls = nullptr);
  ~RankGroup();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(peers_.size()); }

  // These are for one thread at a time, and fail once the group has ended.

  // Every rank's `value`, in rank order.
  absl::StatusOr<std::vector<std::string>> Exchange(std::string_view value);
  // Joins the ranks' backends, once. The result is aborted when the group ends, and must not
  // outlive it. The backend must.
  absl::StatusOr<std::shared_ptr<Transport>> Connect(Backend& backend);
  // From the leader to all others. It does not wait for them.
  absl::Status SendWork(std::string_view work);
  absl::StatusOr<std::string> ReceiveWork();

  // These are thread-safe.

  // Ends the group and tells the others `why`, unless it has ended.
  void Fail(const absl::Status& why);
  // Ends the group with Cancelled. The others take that for a failure unless this is the leader.
  void Stop();
  // From any other rank to the leader, which then says `drain_asked`.
  void AskToDrain();
  bool drain_asked() const { return drain_asked_; }
  // Waits for the group to end, and returns why it did.
  absl::Status AwaitEnd();
  // Whether no rank has left. A rank leaves before it aborts its transport, so results that were
  // computed before this returns true are sound.
  bool Intact();

 private:
  struct Peer {
    Link link;
    std::deque<Frame> inbox;
    std::chrono::milliseconds silence{0};
  };

  // These need the mutex.
  void Broadcast(FrameKind kind, std::string_view payload = {});
  absl::StatusOr<std::string> Take(std::unique_lock<std::mutex>& lock, int from, FrameKind kind);
  void End(const absl::Status& why, FrameKind last_word = FrameKind::kFailure);
  void Lose(int rank, std::string_view why);
  void Listen(int rank);
  void Beat();

  void Watch();
  absl::StatusOr<std::vector<int>> OpenSockets();

  const int rank_;
  const std::chrono::milliseconds timeout_;
  const std::shared_ptr<const TlsIdentity> tls_;
  std::atomic<bool> drain_asked_ = false;
  const int wake_;  // An eventfd that ends the watcher's poll.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Peer> peers_;
  absl::Status end_;        // OK until the group ends.
  std::vector<Link> mesh_;  // Lent to the transport.
  // Held here so that the watcher is never its last owner.
  std::shared_ptr<Transport> transport_;
  std::thread watcher_;
};

}  // namespace tandem
