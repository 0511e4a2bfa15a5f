#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "router/cluster/replica_link.h"
#include "router/generation/drafting/draft_workers.h"
#include "router/generation/generation.h"
#include "router/generation/task_pool.h"

namespace tandem {

struct DispatcherOptions {
  std::vector<std::string> workers;  // HOST:PORT of each replica.
  std::vector<std::string> draft_workers;
  // How long a request waits while no replica can take it.
  std::chrono::seconds replica_wait{30};
  // How long a client may leave its stream unread.
  std::chrono::seconds slow_client_limit{60};
  // How long a worker's process may answer nothing.
  std::chrono::seconds worker_timeout{20};
};

// Places generations on replicas and carries orders and reports between them. Preemption, a lost
// replica and a row with too few candidates all end the same way: the generation is placed again.
// Thread-safe.
class Dispatcher {
 public:
  using CallId = uint64_t;

  Dispatcher(const ServedModel& model, DispatcherOptions options);
  ~Dispatcher();

  // Connects to the replicas. `on_ready` is told whether any is ready, whenever that may change.
  void Start(std::function<void(bool)> on_ready);
  // Ends every call, and calls `on_ready` no more.
  void Stop();

  // A call can be ended from here on, while its job is still being prepared.
  CallId Register(std::shared_ptr<ResponseSink> sink);
  bool IsLive(CallId id) const;
  void Run(CallId id, Job job);
  // Does nothing if the call has ended.
  void End(CallId id, const absl::Status& status);

  v1::GetModelResponse GetModel() const;

 private:
  using Clock = Generation::Clock;

  struct Replica {
    std::string address;
    std::optional<v1::ReplicaInfo> info;  // Set while it is ready.
    std::string fingerprint;
    std::unordered_map<uint64_t, CallId> calls;  // By sequence.
    std::unique_ptr<ReplicaLink> link;
  };

  struct Call {
    CallId id;
    std::shared_ptr<ResponseSink> sink;
    Clock::time_point arrival;
    std::optional<Generation> generation;
    Replica* replica = nullptr;  // Null while no worker has it.
    uint64_t sequence = 0;
    Clock::time_point last_placed;
    Clock::time_point last_reading;
  };

  void OnResponse(Replica& replica, const v1::SessionResponse& response);
  void OnLost(Replica& replica, const absl::Status& status);
  void Tick();

  // These need the mutex. Those that take a call may end it.
  void Welcome(Replica& replica, const v1::ReplicaInfo& info);
  void Consume(Call& call, const v1::Report& report);
  void Place(Call& call);
  absl::StatusOr<Replica*> Choose(const Generation& generation);
  void Feed(Call& call);
  void Watch(Call& call);
  void Detach(Call& call);
  void Finish(Call& call, const absl::Status& status);
  void ForEachGeneration(void (Dispatcher::*visit)(Call&));
  void PublishReadiness() const;

  const ServedModel& model_;
  const DispatcherOptions options_;
  mutable std::mutex mutex_;
  std::function<void(bool)> on_ready_;
  DraftWorkers draft_workers_;
  std::map<CallId, Call> calls_;  // Oldest first.
  std::vector<Replica> replicas_;
  uint64_t last_id_ = 0;  // Of calls and sequences alike.
  TaskPool mask_pool_;
  std::jthread ticker_;
};

}  // namespace tandem
