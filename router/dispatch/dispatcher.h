#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"
#include "proto/runtime/mutex.h"
#include "router/cluster/model_gate.h"
#include "router/cluster/replica_set.h"
#include "router/cluster/versions.h"
#include "router/dispatch/admission.h"
#include "router/dispatch/call_table.h"
#include "router/dispatch/dispatch_metrics.h"
#include "router/dispatch/placer.h"
#include "router/dispatch/quarantine.h"
#include "router/dispatch/readiness.h"
#include "router/dispatch/time_limits.h"
#include "router/request/drafting/draft_workers.h"

namespace tandem {

struct DispatcherOptions {
  std::vector<std::string> workers;  // HOST:PORT of a replica, or dns:///NAME:PORT of several.
  std::vector<std::string> draft_workers;
  // If not empty, the replicas' weights must have this hash, in place of the model's own.
  std::string weights_hash;
  // How long a worker may send nothing, not even a heartbeat.
  std::chrono::seconds worker_timeout{3};
  AdmissionLimits admission;
  TimeLimits time_limits;
};

// The network, the time and the threads that a dispatcher uses. Tests put fakes in their place.
struct DispatcherEnvironment {
  LinkFactory new_link;
  DispatchClock clock = [] { return std::chrono::steady_clock::now(); };
  std::function<std::unique_ptr<TurnExecutor>(const TurnExecutor::RunTurn&)> new_executor =
      NewTurnPools;
};

// Connects calls with replicas. It takes events from clients, workers, turns and a timer, and under
// one mutex passes each to the parts that it concerns:
//
//   CallTable        the calls, their turns and their ends
//   Admission        the limits on requests and queues
//   Placer           waiting for a replica, placement and migration
//   Versions         which weights and adapters are served
//   Quarantine       finding a request that crashes workers
//   TimeLimits       how long a call may wait for a replica or for its client
//   Readiness        whether the router takes requests
//   DispatchMetrics  totals, latencies and the request log
//
// The mutex guards only that bookkeeping. A request's own work, and every call of its sink, runs in
// turns with no lock held (see turn.h). Thread-safe.
class Dispatcher {
 public:
  // `model` must outlive the dispatcher.
  Dispatcher(const ServedModel& model, DispatcherOptions options,
             DispatcherEnvironment environment);
  ~Dispatcher();

  // Starts a thread that calls Tick. `on_ready` is told whether the router takes requests, whenever
  // that may have changed, with the mutex held.
  void Start(std::function<void(bool)> on_ready) ABSL_LOCKS_EXCLUDED(mutex_);
  // Connects to replicas, applies the time limits and places the calls that wait. Only a test that
  // does not call Start calls this.
  void Tick() ABSL_LOCKS_EXCLUDED(mutex_);
  // Takes no more requests.
  void Drain() ABSL_LOCKS_EXCLUDED(mutex_);
  // Ends every call, waits until their sinks know, and calls `on_ready` no more.
  void Stop() ABSL_LOCKS_EXCLUDED(mutex_);

  // Adds a call. It can be ended from here on, while its job is still being prepared.
  CallId Register(std::shared_ptr<ResponseSink> sink) ABSL_LOCKS_EXCLUDED(mutex_);
  // Fails if there is no room for the call that `tenant` has just registered. That is known before
  // any work is spent on preparing it.
  absl::Status CheckRoom(const std::string& tenant) const ABSL_LOCKS_EXCLUDED(mutex_);
  bool IsLive(CallId id) const ABSL_LOCKS_EXCLUDED(mutex_);
  // The adapter that `request` asks for, or null for the base. The first answer for a `pin`, which
  // may be null, is kept for the request's later prompts.
  absl::StatusOr<SharedVersion> FindAdapter(const v1::GenerateRequest& request, ClassPin* pin) const
      ABSL_LOCKS_EXCLUDED(mutex_);
  // These two do nothing if the call has ended.
  void Run(CallId id, Job job) ABSL_LOCKS_EXCLUDED(mutex_);
  // The call's sink is told a moment later, on another thread.
  void End(CallId id, const absl::Status& status) ABSL_LOCKS_EXCLUDED(mutex_);

  // These are for the Updater. They call their arguments with the mutex held.
  absl::Status EditVersions(absl::FunctionRef<absl::Status(Versions&)> edit)
      ABSL_LOCKS_EXCLUDED(mutex_);
  void EndTrial(uint64_t id) ABSL_LOCKS_EXCLUDED(mutex_);
  // Blocks until `done` returns true. It fails if the dispatcher stops first.
  absl::Status AwaitVersions(absl::FunctionRef<bool(const Versions&)> done)
      ABSL_LOCKS_EXCLUDED(mutex_);

  // While no replica is ready, the context length is the last one that was known.
  v1::GetModelResponse GetModel() const ABSL_LOCKS_EXCLUDED(mutex_);
  v1::GetStatusResponse GetStatus() const ABSL_LOCKS_EXCLUDED(mutex_);
  // In Prometheus's text format.
  std::string Metrics() const ABSL_LOCKS_EXCLUDED(mutex_);

 private:
  ReplicaSet::Handlers ReplicaHandlers();
  absl::Status AdmitReplica(const v1::ReplicaInfo& info) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnReplicaChanged(Replica& replica) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnReplicaLost(Replica& replica, bool died) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnReport(Call& call, v1::Report& report) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnDraftTokens(CallId id) ABSL_LOCKS_EXCLUDED(mutex_);

  void RunTurn(std::shared_ptr<Call> call) ABSL_LOCKS_EXCLUDED(mutex_);
  void RunLastTurn(std::shared_ptr<Call> call) ABSL_LOCKS_EXCLUDED(mutex_);
  // These may end the call.
  void ApplyTurn(Call& call, TurnResult& result) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckClient(Call& call, DispatchTime now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndCall(Call& call, const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  // Acts on a change of the catalog or of a replica, and places the calls that can now be placed.
  void FollowVersions() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void EndIfAborted(Call& call) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void UpdateReadiness() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::GetStatusResponse DescribeStatus() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const ServedModel& model_;
  const DispatcherOptions options_;
  const DispatcherEnvironment environment_;
  mutable Mutex mutex_;
  std::condition_variable last_turn_ended_;
  std::condition_variable versions_changed_;
  bool stopped_ ABSL_GUARDED_BY(mutex_) = false;
  DraftWorkers draft_workers_;  // Its mutex may be held when ours is taken, but not the reverse.
  ReplicaSet replicas_;
  const std::unique_ptr<TurnExecutor> executor_;
  ModelGate gate_ ABSL_GUARDED_BY(mutex_);
  Versions versions_ ABSL_GUARDED_BY(mutex_);
  CallTable calls_ ABSL_GUARDED_BY(mutex_);
  Admission admission_ ABSL_GUARDED_BY(mutex_);
  Placer placer_ ABSL_GUARDED_BY(mutex_);
  Quarantine quarantine_ ABSL_GUARDED_BY(mutex_);
  Readiness readiness_ ABSL_GUARDED_BY(mutex_);
  DispatchMetrics metrics_ ABSL_GUARDED_BY(mutex_);
  std::jthread ticker_;
};

}  // namespace tandem
