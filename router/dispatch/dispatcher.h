#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "router/cluster/model_gate.h"
#include "router/cluster/placement.h"
#include "router/cluster/replica_set.h"
#include "router/dispatch/class_pins.h"
#include "router/dispatch/key_shares.h"
#include "router/dispatch/ledger.h"
#include "router/dispatch/turn_pool.h"
#include "router/dispatch/waiting_calls.h"
#include "router/request/drafting/draft_workers.h"

namespace tandem {

struct DispatcherOptions {
  std::vector<std::string> workers;  // HOST:PORT of a replica, or dns:///NAME:PORT of several.
  // If not empty, the replicas' weights must have this hash, in place of the model's own.
  std::string weights_hash;
  // How long a request waits while no replica can take it.
  std::chrono::seconds replica_wait{30};
  // How long a client may leave its stream unread.
  std::chrono::seconds slow_client_limit{60};
  // How long a worker may send nothing, not even a heartbeat.
  std::chrono::seconds worker_timeout{3};
  std::vector<std::string> draft_workers;
  std::shared_ptr<const TlsIdentity> cluster_tls;
  int max_queue = 1024;  // For each replica, and for the requests that have none.
  int max_requests = 65536;
  bool has_tenants = false;
};

// Places generations on replicas and carries orders and reports between them. Preemption, a drain,
// a lost replica and a row with too few candidates all end the same way: the generation is placed
// again. Its mutex guards only that bookkeeping; a request's own work, and every call of its sink,
// runs in turns (see turn.h). Thread-safe.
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
  // Ends every call, waits until their sinks know, and calls `on_ready` no more.
  void Stop();

  // A call can be ended from here on, while its job is still being prepared.
  CallId Register(std::shared_ptr<ResponseSink> sink);
  // Fails if the call that `tenant` has just registered cannot be served, which needs no look at
  // it.
  absl::Status CheckRoom(const std::string& tenant = "") const;
  bool IsLive(CallId id) const;
  void Run(CallId id, Job job);
  // Does nothing if the call has ended. Its sink is told a moment later, on another thread.
  void End(CallId id, const absl::Status& status);

  // While no replica is ready, the context is the last one that was known.
  v1::GetModelResponse GetModel() const;
  v1::GetStatusResponse GetStatus() const;
  std::string Metrics() const;

 private:
  using Clock = Generation::Clock;
  using CallPool = TurnPool<std::shared_ptr<Call>>;

  void Tick();
  void RunTurn(std::shared_ptr<Call> call);

  // These need the mutex. Those that take a call may end it.
  absl::Status Admit(const v1::ReplicaInfo& info);
  void OnChange(Replica& replica);
  void OnLost(Replica& replica, bool died);
  void OnReport(Call& call, v1::Report report);
  void RequestTurn(Call& call);
  void Apply(Call& call, TurnResult& result);
  Choice Choose(const Call& call, bool leaving_for_its_class);
  // As a WaitingCalls::Placer.
  bool Place(Call& call);
  void PlaceWaiting();
  void Open(Call& call, Replica& replica);
  void MoveOff(Replica& replica);
  void Watch(Call& call, Clock::time_point now);
  void Detach(Call& call);
  void Requeue(Call& call);
  void CountMigration(Call& call);
  void Finish(Call& call, const absl::Status& status);
  // Whether a full queue must take the call all the same.
  bool HasShareOfQueue(const Call& call) const;
  void PublishReplicas();
  v1::GetStatusResponse Status() const;

  const ServedModel& model_;
  const DispatcherOptions options_;
  mutable std::mutex mutex_;
  std::function<void(bool)> on_ready_;
  Ledger ledger_;
  ModelGate gate_;
  std::unique_ptr<DraftWorkers> draft_workers_;
  std::unique_ptr<ReplicaSet> replicas_;
  std::set<std::string> classes_;  // The fingerprints of the replicas that take requests.
  uint32_t context_length_ = 0;    // The longest among them.
  absl::flat_hash_map<CallId, std::shared_ptr<Call>> calls_;
  int ending_calls_ = 0;  // They have left `calls_`, and their sinks do not know yet.
  std::condition_variable all_ended_;
  WaitingCalls waiting_;
  ClassPins class_pins_;
  KeyShares call_shares_;
  KeyShares queue_shares_;
  bool draining_ = false;
  uint64_t last_id_ = 0;  // Of calls, sequences and groups of suspects alike.
  // A grammar can make a token cost anything, so those that have one cannot take the threads of
  // those that have none, nor the slow ones those of the rest.
  CallPool plain_pool_;
  CallPool grammar_pool_;
  CallPool slow_pool_;
  std::jthread ticker_;
};

}  // namespace tandem
