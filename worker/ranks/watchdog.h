#pragma once

#include <atomic>
#include <boost/asio/steady_timer.hpp>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "proto/runtime/mutex.h"
#include "worker/ranks/peers.h"

namespace tandem {

// Decides when a group has ended, and why. The leader's watchdog has a connection to each
// follower's. Each has a thread of its own that sends heartbeats and listens for them, so a rank
// that is only busy never looks lost. The first failure on any rank ends the group on all of them.
//
// Thread-safe.
class Watchdog {
 public:
  // A peer that is silent for `timeout` is lost.
  Watchdog(int rank, std::unique_ptr<Peers> peers, std::chrono::milliseconds timeout);
  ~Watchdog();

  // These end the group, unless it has ended, and return once the peers have been sent the cause.
  void Fail(std::string_view why) ABSL_LOCKS_EXCLUDED(mutex_);
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

  // Stops the group and waits for the actions of OnEnd. Only the owner may call it.
  void Join();

  // Has the watchdog's thread run `action` once the group has ended and this rank has hung up.
  // If it has ended already, returns the cause instead.
  absl::Status OnEnd(std::function<void()> action) ABSL_LOCKS_EXCLUDED(mutex_);

  // OK until the group ends. Then Cancelled if it was stopped, and Unavailable if it failed.
  absl::Status status() ABSL_LOCKS_EXCLUDED(mutex_);
  // These return status() once the group has ended or the time is up.
  absl::Status AwaitEnd() ABSL_LOCKS_EXCLUDED(mutex_);
  absl::Status AwaitEndFor(std::chrono::milliseconds time) ABSL_LOCKS_EXCLUDED(mutex_);

  // Has heartbeats carry this count, which must stay safe to call until Join.
  void ReportProgress(std::function<uint64_t()> count);

  // See RankGroup.
  uint64_t progress() const { return progress_; }
  bool Intact();
  void AskToDrain();
  bool drain_asked() const { return drain_asked_; }

 private:
  void EndAndWait(const absl::Status& cause);

  // These run on the watchdog's thread.
  void Run() ABSL_LOCKS_EXCLUDED(mutex_);
  void Beat();
  void ListenTo(int rank);
  void LoseRank(int rank, std::string_view why);
  void Broadcast(const v1::RankMessage& message);
  void AnnounceEnd();

  const int rank_;
  const std::chrono::milliseconds timeout_;
  const int beats_per_timeout_;
  const std::unique_ptr<Peers> peers_;
  std::atomic<uint64_t> progress_ = 0;  // The sum of `heard_progress_`.
  std::atomic<bool> drain_asked_ = false;

  // Only the watchdog's thread uses these.
  boost::asio::steady_timer beat_timer_;
  std::vector<int> silent_beats_;  // By rank: this rank's beats since that one's last message.
  std::vector<uint64_t> heard_progress_;  // By rank.
  std::function<uint64_t()> own_progress_ = [] { return 0; };
  absl::Status cause_;  // The first reason to end. It becomes `end_` once it is sent.

  Mutex mutex_;
  std::condition_variable_any ended_;
  absl::Status end_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::function<void()>> end_actions_ ABSL_GUARDED_BY(mutex_);

  std::thread thread_;
};

}  // namespace tandem
