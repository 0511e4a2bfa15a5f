#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "router/cluster/discovery.h"
#include "router/cluster/replica.h"

namespace tandem {

// Keeps a stream to every replica that discovery finds, and knows which of them are alive.
class ReplicaSet {
 public:
  static constexpr std::chrono::milliseconds kTickPeriod{50};

  // Called with the mutex held.
  struct Handlers {
    // Whether to use a replica that has introduced itself.
    std::function<absl::Status(const v1::ReplicaInfo&)> admit;
    // It has become ready, or begun to leave.
    std::function<void(Replica&)> on_change;
    // It may take the report's contents.
    std::function<void(uint64_t owner, v1::Report&)> on_report;
    // Its sequences are gone. This must close them all. It has `died` if its stream broke while its
    // heartbeat still came, as when a process ends; one that is paused or cut off goes silent first.
    std::function<void(Replica&, bool died)> on_lost;
  };

  // `mutex` guards the replicas. A replica whose heartbeat stops for `silence_limit` is lost.
  ReplicaSet(const std::vector<std::string>& targets, LinkOptions options,
             std::chrono::milliseconds silence_limit, std::mutex& mutex, Handlers handlers);
  ~ReplicaSet() { Close(); }

  // Ends the streams, and waits until no handler runs. The mutex must be free.
  void Close();

  // To be called every kTickPeriod, by one thread, with the mutex free.
  void Tick();

  std::list<Replica>& all() { return replicas_; }
  const std::list<Replica>& all() const { return replicas_; }

 private:
  void Reconcile();
  void Watch(Replica& replica);
  void OnResponse(Replica& replica, v1::SessionResponse& response);
  void Greet(Replica& replica, const v1::ReplicaInfo& info);
  void Lose(Replica& replica, std::string_view why, bool died);

  const Discovery discovery_;
  const LinkOptions options_;
  const int silence_ticks_;
  std::mutex& mutex_;
  const Handlers handlers_;
  std::vector<std::string> addresses_;
  std::list<Replica> replicas_;
  uint64_t ticks_ = 0;
  bool closing_ = false;
};

}  // namespace tandem
