#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "router/cluster/placement.h"
#include "router/cluster/replica_set.h"
#include "router/generation/drafting/draft_workers.h"
#include "router/generation/ledger.h"

namespace tandem {

struct DispatcherOptions {
  std::vector<std::string> workers;  // HOST:PORT of a replica, or dns:///NAME:PORT of several.
  // How long a request waits while no replica can take it.
  std::chrono::seconds replica_wait{30};
  // How long a client may leave its stream unread.
  std::chrono::seconds slow_client_limit{60};
  // How long a worker's connection may leave pings unanswered.
  std::chrono::seconds worker_timeout{20};
  // How long a worker that sends pulses may send nothing.
  std::chrono::seconds silence_limit{3};
  std::vector<std::string> draft_workers;
  std::shared_ptr<const TlsIdentity> cluster_tls;
  int max_queue = 1024;  // For each replica, and for the requests that have none.
  int max_requests = 65536;
  bool has_tenants = false;
};

// Places generations on replicas and carries orders and reports between them. Preemption, a drain,
// a lost replica and a row with too few candidates all end the same way: the generation is placed
// again. Thread-safe.
class Dispatcher {
 public:
  using CallId = uint64_t;

  Dispatcher(const ServedModel& model, DispatcherOptions options);
  ~Dispatcher();

  // Connects to the replicas. `on_ready` is told whether it takes requests, whenever that may
  // change.
  void Start(std::function<void(bool)> on_ready);
  // Takes no more requests.
  void Drain();
  // Ends every call, and calls `on_ready` no more.
  void Stop();

  // A call can be ended from here on, while its job is still being prepared.
  CallId Register(std::shared_ptr<ResponseSink> sink);
  // Fails if the call that was just registered cannot be served, which needs no look at it.
  absl::Status CheckRoom() const;
  bool IsLive(CallId id) const;
  void Run(CallId id, Job job);
  // Does nothing if the call has ended.
  void End(CallId id, const absl::Status& status);

  v1::GetModelResponse GetModel() const;
  v1::GetStatusResponse GetStatus() const;
  std::string Metrics() const;

 private:
  using Clock = Generation::Clock;

  void Tick();

  // These need the mutex. Those that take a call may end it.
  absl::Status Admit(const v1::ReplicaInfo& info) const;
  void OnChange(Replica& replica);
  void OnLost(Replica& replica);
  void Consume(Call& call, const v1::Report& report);
  Choice Choose(const Call& call, bool leaving_for_its_class);
  // Returns false if the call is held back by the pace of replays, and so are all younger ones.
  bool Place(Call& call);
  void PlaceWaiting();
  void Open(Call& call, Replica& replica);
  void MoveOff(Replica& replica);
  void Feed(Call& call);
  void Watch(Call& call, Clock::time_point now);
  void Detach(Call& call);
  void Uproot(Call& call);
  void Finish(Call& call, const absl::Status& status);
  void PublishReadiness() const;
  v1::GetStatusResponse Status() const;

  const ServedModel& model_;
  const DispatcherOptions options_;
  mutable std::mutex mutex_;
  std::function<void(bool)> on_ready_;
  Ledger ledger_;
  std::unique_ptr<DraftWorkers> draft_workers_;
  std::unique_ptr<ReplicaSet> replicas_;
  absl::node_hash_map<CallId, Call> calls_;
  std::set<CallId> waiting_;  // Generations that have no replica, oldest first.
  bool paced_ = false;        // One of them is held back by the pace of replays.
  bool draining_ = false;
  uint64_t last_id_ = 0;  // Of calls and sequences alike.
  TaskPool mask_pool_;
  std::jthread ticker_;
};

}  // namespace tandem
