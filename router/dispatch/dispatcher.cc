#include "router/dispatch/dispatcher.h"

#include <utility>

#include "absl/hash/hash.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "proto/fingerprint.h"
#include "proto/sampling/prefix_marks.h"

namespace tandem {
namespace {

ModelGate GateFor(ModelIdentity identity, const std::string& weights_hash) {
  if (!weights_hash.empty()) identity.weights = weights_hash;
  return {std::move(identity), " (to serve them, start the router with that --weights-hash)"};
}

uint64_t KeyOf(const std::string& tenant) { return absl::HashOf(tenant); }

}  // namespace

Dispatcher::Dispatcher(const ServedModel& model, DispatcherOptions options,
                       DispatcherEnvironment environment)
    : model_(model),
      options_(std::move(options)),
      environment_(std::move(environment)),
      draft_workers_(options_.draft_workers, environment_.new_link, options_.worker_timeout,
                     model.vocab_size),
      replicas_(options_.workers, environment_.new_link, options_.worker_timeout, mutex_,
                ReplicaHandlers()),
      executor_(environment_.new_executor(std::bind_front(&Dispatcher::RunTurn, this))),
      gate_(GateFor(model.identity, options_.weights_hash)),
      versions_(replicas_.all(), model.options.name),
      calls_(*executor_),
      admission_(options_.admission),
      placer_({.replicas = replicas_.all(),
               .versions = versions_,
               .calls = calls_,
               .admission = admission_,
               .time_limits = options_.time_limits,
               .clock = environment_.clock,
               .addresses = absl::StrJoin(options_.workers, ", "),
               .fail =
                   [this](Call& call, const absl::Status& status) {
                     mutex_.AssumeHeld();
                     EndCall(call, status);
                   }}),
      metrics_(environment_.clock) {}

Dispatcher::~Dispatcher() {
  Stop();
  executor_->Stop();
  replicas_.Close();
}

void Dispatcher::Start(std::function<void(bool)> on_ready) {
  const MutexLock lock(mutex_);
  readiness_.SetListener(std::move(on_ready));
  UpdateReadiness();
  ticker_ = std::jthread([this](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      Tick();
      std::this_thread::sleep_for(ReplicaSet::kTickPeriod);
    }
  });
}

void Dispatcher::Tick() {
  replicas_.Tick();
  draft_workers_.Tick();
  const MutexLock lock(mutex_);
  const DispatchTime now = environment_.clock();
  calls_.ForEach([&](Call& call) {
    mutex_.AssumeHeld();
    if (call.runner) CheckClient(call, now);
  });
  placer_.PlaceWaiting();
  placer_.MoveOffLeavingReplicas();
  versions_.TellReplicas(calls_.size() > 0);
}

void Dispatcher::Drain() {
  const MutexLock lock(mutex_);
  admission_.Drain();
  UpdateReadiness();
}

void Dispatcher::Stop() {
  ticker_ = {};
  const MutexLock lock(mutex_);
  stopped_ = true;
  versions_changed_.notify_all();
  readiness_.SetListener(nullptr);
  admission_.Drain();
  calls_.ForEach([&](Call& call) {
    mutex_.AssumeHeld();
    EndCall(call, absl::UnavailableError("the router is shutting down"));
  });
  while (calls_.has_last_turns_due()) mutex_.Wait(last_turn_ended_);
}

CallId Dispatcher::Register(std::shared_ptr<ResponseSink> sink) {
  const auto call = std::make_shared<Call>();
  call->sink = std::move(sink);
  call->arrival = environment_.clock();
  call->key = KeyOf(call->caller().tenant);
  call->class_pin = call->caller().class_pin;
  if (call->class_pin == nullptr) call->class_pin = std::make_shared<ClassPin>();
  const MutexLock lock(mutex_);
  calls_.Add(call);
  admission_.OnRegistered(*call);
  return call->id;
}

absl::Status Dispatcher::CheckRoom(const std::string& tenant) const {
  const MutexLock lock(mutex_);
  const v1::Catalog::Pause pause = versions_.catalog().pause();
  if (pause == v1::Catalog::PAUSE_ABORT || pause == v1::Catalog::PAUSE_WAIT) {
    return absl::UnavailableError("the server is paused until a call of /resume");
  }
  return admission_.CheckRoom(KeyOf(tenant));
}

absl::StatusOr<SharedVersion> Dispatcher::FindAdapter(const v1::GenerateRequest& request,
                                                      ClassPin* pin) const {
  const MutexLock lock(mutex_);
  if (pin != nullptr && pin->adapter != nullptr) return pin->adapter;
  const std::string& fingerprint = request.fingerprint();
  const bool is_named =
      !request.model().empty() || FingerprintWithoutAdapter(fingerprint) != fingerprint;
  const std::string& name = is_named ? request.model() : model_.options.default_adapter;
  ASSIGN_OR_RETURN(SharedVersion adapter, versions_.FindAdapter(name, fingerprint));
  if (pin != nullptr) pin->adapter = adapter;
  return adapter;
}

bool Dispatcher::IsLive(CallId id) const {
  const MutexLock lock(mutex_);
  return calls_.Find(id) != nullptr;
}

void Dispatcher::Run(CallId id, Job job) {
  const MutexLock lock(mutex_);
  Call* call = calls_.Find(id);
  if (call == nullptr) return;
  if (!options_.draft_workers.empty() && job.speculation != v1::SPECULATION_UNSPECIFIED) {
    const bool always = job.speculation == v1::SPECULATION_ALWAYS;
    job.drafts.Add(draft_workers_.NewDrafter(job.prompt,
                                             CacheScope(call->caller().tenant, "", job.cache_salt),
                                             always, [this, id] { OnDraftTokens(id); }));
  }
  call->adapter = job.adapter;
  call->cache_salt = job.cache_salt;
  call->runner.emplace(std::move(job), model_, *call->sink, environment_.clock, call->arrival);
  call->progress = call->runner->progress();
  call->last_read = environment_.clock();
  admission_.OnPrepared(*call);
  EndIfAborted(*call);
  if (!call->end) placer_.PlaceNew(*call);
}

void Dispatcher::End(CallId id, const absl::Status& status) {
  const MutexLock lock(mutex_);
  if (Call* call = calls_.Find(id)) EndCall(*call, status);
}

absl::Status Dispatcher::EditVersions(absl::FunctionRef<absl::Status(Versions&)> edit) {
  const MutexLock lock(mutex_);
  if (stopped_) return absl::UnavailableError("the router is shutting down");
  absl::Status status = edit(versions_);
  FollowVersions();
  return status;
}

void Dispatcher::EndTrial(uint64_t id) {
  const MutexLock lock(mutex_);
  versions_.EndTrial(id);  // The replicas hear of it at the next tick.
}

absl::Status Dispatcher::AwaitVersions(absl::FunctionRef<bool(const Versions&)> done) {
  const MutexLock lock(mutex_);
  while (!stopped_) {
    if (done(versions_)) return absl::OkStatus();
    mutex_.Wait(versions_changed_);
  }
  return absl::UnavailableError("the router is shutting down; the change may still take effect");
}

v1::GetModelResponse Dispatcher::GetModel() const {
  v1::GetModelResponse model;
  model.set_default_adapter(model_.options.default_adapter);
  model.set_vocab_size(model_.vocab_size);
  model.set_tandem_version(TANDEM_VERSION);
  model.set_hub_commit(model_.hub_commit);
  const MutexLock lock(mutex_);
  readiness_.Describe(model);
  versions_.Describe(model);
  return model;
}

v1::GetStatusResponse Dispatcher::GetStatus() const {
  const MutexLock lock(mutex_);
  return DescribeStatus();
}

std::string Dispatcher::Metrics() const {
  const MutexLock lock(mutex_);
  return metrics_.Page(DescribeStatus(), model_.options.trainer.any()) + versions_.Metrics();
}

// The replica set calls these with our mutex held.
ReplicaSet::Handlers Dispatcher::ReplicaHandlers() {
  ReplicaSet::Handlers handlers;
  handlers.admit = std::bind_front(&Dispatcher::AdmitReplica, this);
  handlers.on_change = std::bind_front(&Dispatcher::OnReplicaChanged, this);
  handlers.on_lost = std::bind_front(&Dispatcher::OnReplicaLost, this);
  handlers.on_report = [this](CallId id, v1::Report& report) {
    mutex_.AssumeHeld();
    OnReport(calls_.at(id), report);
  };
  return handlers;
}

absl::Status Dispatcher::AdmitReplica(const v1::ReplicaInfo& info) {
  if (info.vocab_size() != model_.vocab_size) {
    return absl::FailedPreconditionError(
        absl::StrCat("it serves another model: it has ", info.vocab_size(),
                     " tokens and this router's has ", model_.vocab_size));
  }
  return gate_.Admit(info);
}

void Dispatcher::OnReplicaChanged(Replica& replica) {
  // The fingerprint names the context, since an answer without max_tokens ends there.
  replica.fingerprint = absl::StrCat(replica.info->numeric_class(), "-ctx",
                                     replica.info->context_length(), "-text_", model_.text_hash);
  // If this very process was taken for dead, only its connection had broken.
  calls_.ForEach([&](Call& call) {
    mutex_.AssumeHeld();
    if (Quarantine::WithdrawDeath(replica.process_id, call)) placer_.LeaveSuspectGroup(call);
  });
  FollowVersions();
}

void Dispatcher::OnReplicaLost(Replica& replica, bool died) {
  std::vector<Call*> calls;
  for (const CallId id : replica.SortedOwners()) calls.push_back(&calls_.at(id));
  const bool crashed = died && !replica.leaving();
  Call* guilty = crashed ? quarantine_.BlameDeath(replica, calls) : nullptr;
  for (Call* call : calls) placer_.Migrate(*call);
  if (guilty != nullptr) {
    EndCall(*guilty, absl::InternalError(absl::StrCat(
                         guilty->suspicion.deaths.size(),
                         " replicas died while they ran this request, the last with it alone")));
  }
  FollowVersions();
}

void Dispatcher::OnReport(Call& call, v1::Report& report) {
  admission_.OnStarted(call);
  placer_.OnReport(call, report);
  call.input.reports.push_back(std::move(report));
  calls_.RequestTurn(call);
}

void Dispatcher::OnDraftTokens(CallId id) {
  const MutexLock lock(mutex_);
  if (Call* call = calls_.Find(id)) calls_.RequestTurn(*call);
}

// The input and the result may be large, so they are declared to outlive the locks.
void Dispatcher::RunTurn(std::shared_ptr<Call> call) {
  bool has_ended = false;
  const TurnInput input = [&] {
    const MutexLock lock(mutex_);
    has_ended = call->end.has_value();
    return CallTable::BeginTurn(*call);
  }();
  if (has_ended) return RunLastTurn(std::move(call));

  TurnResult result = call->runner->Run(input);
  const MutexLock lock(mutex_);
  if (!call->end) ApplyTurn(*call, result);
  calls_.EndTurn(*call, result.wants_turn);
}

// Nothing else refers to the call any more, so it is read and freed without the lock.
void Dispatcher::RunLastTurn(std::shared_ptr<Call> call) {
  call->runner.reset();
  call->sink->OnDone(*call->end);
  call = nullptr;
  const MutexLock lock(mutex_);
  calls_.EndLastTurn();
  if (!calls_.has_last_turns_due()) last_turn_ended_.notify_all();
}

void Dispatcher::ApplyTurn(Call& call, TurnResult& result) {
  metrics_.CountTokens(call, result.progress.output_length() - call.progress.output_length());
  call.progress = std::move(result.progress);
  const bool was_isolated = call.isolated;
  Quarantine::ClearIfInnocent(call);
  // The call may have been moved during its turn.
  const auto is_current = [&](uint64_t sequence) {
    return call.replica != nullptr && call.sequence == sequence;
  };
  if (result.end) {
    if (result.end->ok()) placer_.KeepClass(call);
    EndCall(call, *result.end);
  } else if (is_current(result.lost_sequence)) {
    placer_.PlaceAgain(call);
  } else if (result.order && is_current(result.order->sequence())) {
    call.replica->Send(call.sequence, *std::move(result.order));
  }
  if (was_isolated && !call.isolated) placer_.PlaceHeldBack();
}

void Dispatcher::CheckClient(Call& call, DispatchTime now) {
  if (!call.generation().client_is_behind()) {
    call.last_read = now;
    // If the client has just caught up, the worker waits for credit and will send no report.
    if (call.progress.short_of_credit && call.replica != nullptr) calls_.RequestTurn(call);
    return;
  }
  call.waiting_since = now;  // It waits for its client, and not for a replica.
  // A suspect that cannot go on would keep its replica from all other calls.
  if (call.isolated) placer_.Requeue(call);
  const absl::Status status = options_.time_limits.CheckClient(call, now);
  if (!status.ok()) EndCall(call, status);
}

void Dispatcher::EndCall(Call& call, const absl::Status& status) {
  metrics_.CountEnd(call, status);
  placer_.Remove(call);
  admission_.OnEnded(call);
  calls_.End(call, status);
}

void Dispatcher::FollowVersions() {
  versions_.FollowReplicas();
  gate_.NoteUpdate(versions_.catalog().weights().hash());
  calls_.ForEach([&](Call& call) {
    mutex_.AssumeHeld();
    EndIfAborted(call);
  });
  versions_.TellReplicas(calls_.size() > 0);
  UpdateReadiness();
  placer_.PlaceWaiting();
  versions_changed_.notify_all();
}

void Dispatcher::EndIfAborted(Call& call) {
  const v1::Catalog& catalog = versions_.catalog();
  if (catalog.pause() == v1::Catalog::PAUSE_ABORT) {
    EndCall(call, absl::UnavailableError("an administrator has paused the server"));
  } else if (catalog.aborts_requests() && call.class_pin->weights != nullptr) {
    EndCall(call, absl::UnavailableError("an update of the weights has ended the request"));
  }
}

void Dispatcher::UpdateReadiness() { readiness_.Update(replicas_.all(), admission_.draining()); }

v1::GetStatusResponse Dispatcher::DescribeStatus() const {
  v1::GetStatusResponse status = metrics_.Describe(replicas_.all(), calls_.size());
  status.set_model(model_.options.name);
  status.set_tandem_version(TANDEM_VERSION);
  status.set_hub_commit(model_.hub_commit);
  status.set_draining(admission_.draining());
  status.set_migrations(placer_.migrations());
  return status;
}

}  // namespace tandem
