#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <string>
#include <string_view>
#include <vector>

#include "proto/runtime/mutex.h"
#include "router/cluster/discovery.h"
#include "router/cluster/replica.h"

namespace tandem {

// Keeps a session with every replica that discovery finds, and knows which of them are alive. It
// shares its owner's mutex, so that a worker's response takes one lock to reach its requests.
class ReplicaSet {
 public:
  static constexpr std::chrono::milliseconds kTickPeriod{50};

  // Called with the mutex held.
  struct Handlers {
    // Fails, saying why, if a replica of our protocol version must not be used.
    std::function<absl::Status(const v1::ReplicaInfo&)> admit;
    // The replica has become ready, has begun or ceased to leave, or holds other versions.
    std::function<void(Replica&)> on_change;
    // It may move the report's contents away.
    std::function<void(uint64_t owner, v1::Report&)> on_report;
    // The replica's sequences are gone, and this must close them all. `died` means that its session
    // broke while heartbeats still came, as when a process ends. One that is paused or cut off goes
    // silent first.
    std::function<void(Replica&, bool died)> on_lost;
  };

  // `targets` are as for Discovery. A replica that sends nothing for `timeout` is lost.
  ReplicaSet(const std::vector<std::string>& targets, LinkFactory new_link,
             std::chrono::milliseconds timeout, Mutex& mutex, Handlers handlers);
  ~ReplicaSet() { Close(); }

  // Ends the sessions, and waits until no handler runs. Tick must not be called again.
  void Close() ABSL_LOCKS_EXCLUDED(mutex_);

  // Follows discovery, connects, and gives up on silent replicas. One thread must call it every
  // kTickPeriod.
  void Tick() ABSL_LOCKS_EXCLUDED(mutex_);

  // The list may be used only with the mutex held. Its address never changes.
  std::list<Replica>& all() ABSL_NO_THREAD_SAFETY_ANALYSIS { return replicas_; }
  const std::list<Replica>& all() const ABSL_NO_THREAD_SAFETY_ANALYSIS { return replicas_; }

 private:
  void FollowDiscovery() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Add(const std::string& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckSession(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnResponse(Replica& replica, v1::SessionResponse& response) ABSL_LOCKS_EXCLUDED(mutex_);
  void OnSessionEnded(Replica& replica, const absl::Status& why) ABSL_LOCKS_EXCLUDED(mutex_);
  // Returns whether the replica is admitted.
  bool OnGreeting(Replica& replica, const v1::ReplicaInfo& info)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void MarkLost(Replica& replica, std::string_view why, bool died)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Discovery discovery_;
  const LinkFactory new_link_;
  const int timeout_ticks_;
  Mutex& mutex_;
  const Handlers handlers_;
  std::vector<std::string> addresses_ ABSL_GUARDED_BY(mutex_);  // As discovery last gave them.
  std::list<Replica> replicas_ ABSL_GUARDED_BY(mutex_);
  uint64_t ticks_ ABSL_GUARDED_BY(mutex_) = 0;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace tandem
