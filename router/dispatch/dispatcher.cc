#include "router/dispatch/dispatcher.h"

#include <algorithm>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "router/dispatch/suspects.h"

namespace tandem {
namespace {

// A request with no replica is told so this long before its deadline would say less.
constexpr std::chrono::milliseconds kDeadlineMargin(200);

int Cores() { return static_cast<int>(std::thread::hardware_concurrency()); }

bool Takes(const Replica& replica) { return replica.info && !replica.leaving(); }

ModelGate GateFor(ModelIdentity identity, const std::string& weights_hash) {
  if (!weights_hash.empty()) identity.weights = weights_hash;
  return {std::move(identity), " (to serve them, start the router with that --weights-hash)"};
}

// Each of these stops the call from counting for something on its replica.
void MarkStarted(Call& call) {
  call.replica->unstarted -= std::exchange(call.unstarted, false) ? 1 : 0;
}
void MarkReplayed(Call& call) {
  call.replica->replay_tokens -= std::exchange(call.replay_tokens, 0);
}
void ShareReplica(Call& call) {
  if (std::exchange(call.holds_replica, false)) --call.replica->suspects;
}

// The numeric class that it belongs to; empty while any will do.
const std::string& ClassOf(const Call& call) {
  return call.has_rows ? call.fingerprint : call.class_pin->fingerprint;
}

}  // namespace

Dispatcher::Dispatcher(const ServedModel& model, DispatcherOptions options)
    : model_(model),
      options_(std::move(options)),
      gate_(GateFor(model.identity, options_.weights_hash)),
      plain_pool_(std::clamp(Cores() / 2, 2, 4), std::bind_front(&Dispatcher::RunTurn, this)),
      grammar_pool_(std::clamp(Cores(), 2, 8), std::bind_front(&Dispatcher::RunTurn, this)),
      slow_pool_(std::clamp(Cores() / 4, 1, 4), std::bind_front(&Dispatcher::RunTurn, this)) {
  const LinkOptions link = {options_.cluster_tls};
  draft_workers_ = std::make_unique<DraftWorkers>(
      options_.draft_workers, link, options_.worker_timeout, model.vocab_size);
  replicas_ = std::make_unique<ReplicaSet>(
      options_.workers, link, options_.worker_timeout, mutex_,
      ReplicaSet::Handlers{
          .admit = std::bind_front(&Dispatcher::Admit, this),
          .on_change = std::bind_front(&Dispatcher::OnChange, this),
          .on_report = [this](CallId id,
                              v1::Report& report) { OnReport(*calls_.at(id), std::move(report)); },
          .on_lost = std::bind_front(&Dispatcher::OnLost, this)});
}

Dispatcher::~Dispatcher() {
  Stop();
  for (CallPool* pool : {&plain_pool_, &grammar_pool_, &slow_pool_}) pool->Stop();
  replicas_->Close();
}

void Dispatcher::Start(std::function<void(bool)> on_ready) {
  const std::lock_guard lock(mutex_);
  on_ready_ = std::move(on_ready);
  PublishReplicas();
  ticker_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(ReplicaSet::kTickPeriod)) Tick();
  });
}

void Dispatcher::Drain() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
  PublishReplicas();
}

void Dispatcher::Stop() {
  ticker_ = {};
  std::unique_lock lock(mutex_);
  on_ready_ = nullptr;
  draining_ = true;
  for (auto next = calls_.begin(); next != calls_.end();) {
    Finish(*(next++)->second, absl::UnavailableError("the router is shutting down"));
  }
  all_ended_.wait(lock, [&] { return ending_calls_ == 0; });
}

Dispatcher::CallId Dispatcher::Register(std::shared_ptr<ResponseSink> sink) {
  const auto call = std::make_shared<Call>();
  call->sink = std::move(sink);
  call->arrival = Clock::now();
  call->key = absl::HashOf(call->caller().tenant);
  call->class_pin = call->caller().class_pin;
  if (call->class_pin == nullptr) call->class_pin = std::make_shared<ClassPin>();
  const std::lock_guard lock(mutex_);
  call->id = ++last_id_;
  calls_[call->id] = call;
  call_shares_.Add(call->key);
  return call->id;
}

absl::Status Dispatcher::CheckRoom(const std::string& tenant) const {
  const std::lock_guard lock(mutex_);
  if (draining_) return absl::UnavailableError("the router is shutting down");
  if (calls_.size() <= options_.max_requests) return absl::OkStatus();
  if (!tenant.empty() && call_shares_.WithinShare(absl::HashOf(tenant), options_.max_requests)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrCat("the server is overloaded: it has ",
                                                   options_.max_requests,
                                                   " requests (see --max-requests)"));
}

bool Dispatcher::IsLive(CallId id) const {
  const std::lock_guard lock(mutex_);
  return calls_.contains(id);
}

void Dispatcher::Run(CallId id, Job job) {
  const std::lock_guard lock(mutex_);
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  Call& call = *found->second;
  if (!options_.draft_workers.empty() && job.speculation != v1::SPECULATION_UNSPECIFIED) {
    const auto on_tokens = [this, id] {
      const std::lock_guard lock(mutex_);
      if (const auto entry = calls_.find(id); entry != calls_.end()) RequestTurn(*entry->second);
    };
    job.drafts.Add(draft_workers_->NewDrafter(
        job.prompt, call.caller().tenant, job.speculation == v1::SPECULATION_ALWAYS, on_tokens));
  }
  call.progress = call.runner.emplace(std::move(job), model_, *call.sink, call.arrival).progress();
  call.last_placed = call.last_reading = Clock::now();
  call.queued = true;
  queue_shares_.Add(call.key);
  waiting_.Add(call);
  waiting_.PlaceOne(call, std::bind_front(&Dispatcher::Place, this));
  if (waiting_.size() > options_.max_queue && waiting_.Contains(call) && !HasShareOfQueue(call)) {
    Finish(call, absl::ResourceExhaustedError(
                     absl::StrCat("the server is overloaded: ", options_.max_queue,
                                  " requests wait for a replica (see --max-queue)")));
  }
}

void Dispatcher::End(CallId id, const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  if (const auto found = calls_.find(id); found != calls_.end()) Finish(*found->second, status);
}

v1::GetModelResponse Dispatcher::GetModel() const {
  const std::lock_guard lock(mutex_);
  v1::GetModelResponse model;
  model.set_name(model_.options.name);
  model.set_vocab_size(model_.vocab_size);
  model.set_context_length(context_length_);
  model.mutable_fingerprints()->Add(classes_.begin(), classes_.end());
  for (const Replica& replica : replicas_->all()) {
    if (!Takes(replica)) continue;
    model.set_architecture(replica.info->architecture());
    model.set_ready_replicas(model.ready_replicas() + 1);
  }
  return model;
}

v1::GetStatusResponse Dispatcher::GetStatus() const {
  const std::lock_guard lock(mutex_);
  return Status();
}

std::string Dispatcher::Metrics() const {
  const std::lock_guard lock(mutex_);
  return ledger_.Metrics(Status());
}

v1::GetStatusResponse Dispatcher::Status() const {
  v1::GetStatusResponse status;
  size_t running = 0;
  for (const Replica& replica : replicas_->all())
    running += replica.owners.size() - replica.unstarted;
  status.set_model(model_.options.name);
  status.set_draining(draining_);
  status.set_running_requests(running);
  status.set_queued_requests(calls_.size() - running);
  ledger_.Describe(replicas_->all(), status);
  return status;
}

void Dispatcher::Tick() {
  replicas_->Tick();
  draft_workers_->Tick();
  const std::lock_guard lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (auto next = calls_.begin(); next != calls_.end();) {
    Call& call = *(next++)->second;
    if (call.runner) Watch(call, now);
  }
  PlaceWaiting();
  for (Replica& replica : replicas_->all()) {
    if (replica.leaving()) MoveOff(replica);
  }
}

absl::Status Dispatcher::Admit(const v1::ReplicaInfo& info) {
  if (info.vocab_size() != model_.vocab_size) {
    return absl::FailedPreconditionError(
        absl::StrCat("it serves another model: it has ", info.vocab_size(),
                     " tokens and this router's has ", model_.vocab_size));
  }
  return gate_.Admit(info);
}

void Dispatcher::OnChange(Replica& replica) {
  // The context is named, since an answer without max_tokens ends there.
  replica.fingerprint = absl::StrCat(replica.info->numeric_class(), "-ctx",
                                     replica.info->context_length(), "-", model_.text_hash);
  for (const auto& [id, call] : calls_) {
    if (call->suspicion.deaths.empty()) continue;
    WithdrawDeath(replica.process_id, call->suspicion);
    if (IsSuspect(call->suspicion) || !waiting_.Contains(*call)) continue;
    waiting_.Remove(*call);
    call->suspicion.group = 0;
    waiting_.Add(*call);
  }
  PublishReplicas();
  PlaceWaiting();
}

void Dispatcher::OnLost(Replica& replica, bool died) {
  std::vector<Call*> calls;
  for (const CallId id : replica.SortedOwners()) calls.push_back(calls_.at(id).get());
  Call* guilty = died && !replica.leaving() ? BlameDeath(replica, calls, last_id_) : nullptr;
  for (Call* call : calls) {
    Requeue(*call);
    CountMigration(*call);
  }
  if (guilty != nullptr) {
    Finish(*guilty, absl::InternalError(absl::StrCat(
                        guilty->suspicion.deaths.size(),
                        " replicas died while they ran this request, the last with it alone")));
  }
  PublishReplicas();
  PlaceWaiting();
}

void Dispatcher::OnReport(Call& call, v1::Report report) {
  const bool ends_replay = call.replay_tokens > 0 && report.rows_size() > 0;
  MarkStarted(call);
  if (std::exchange(call.queued, false)) queue_shares_.Remove(call.key);
  if (report.rows_size() > 0) {
    MarkReplayed(call);
    call.moving = false;
    if (!std::exchange(call.has_rows, true)) class_pins_.MakeFinal(*call.class_pin);
  }
  call.input.reports.push_back(std::move(report));
  RequestTurn(call);
  if (ends_replay && waiting_.held_back()) PlaceWaiting();
}

void Dispatcher::RequestTurn(Call& call) {
  call.wants_turn = true;
  if (std::exchange(call.has_turn, true)) return;
  if (call.end || !call.generation().masked()) {
    return plain_pool_.Post(call.key, /*request=*/0, call.shared_from_this());
  }
  const auto request = reinterpret_cast<uintptr_t>(call.class_pin.get());  // Its choices share it.
  CallPool& pool = call.progress.slow ? slow_pool_ : grammar_pool_;
  pool.Post(call.key, request, call.shared_from_this());
}

// Whatever may be large is destroyed with the mutex free.
void Dispatcher::RunTurn(std::shared_ptr<Call> call) {
  std::unique_lock lock(mutex_);
  TurnInput input = std::exchange(call->input, {});
  input.migrations = call->migrations;
  call->wants_turn = false;
  const std::optional<absl::Status> end = call->end;
  lock.unlock();
  if (end) {
    call->runner.reset();
    call->sink->OnDone(*end);
    call = nullptr;
    const std::lock_guard relock(mutex_);
    if (--ending_calls_ == 0) all_ended_.notify_all();
    return;
  }

  TurnResult result = call->runner->Run(input);
  const std::lock_guard relock(mutex_);
  if (!call->end) Apply(*call, result);
  call->has_turn = false;
  if (call->wants_turn || result.wants_turn) RequestTurn(*call);
}

void Dispatcher::Apply(Call& call, TurnResult& result) {
  ledger_.CountTokens(call, result.progress.output_length() - call.progress.output_length());
  call.progress = std::move(result.progress);
  const auto is_current = [&](uint64_t sequence) {
    return call.replica != nullptr && call.sequence == sequence;
  };
  const bool held_replica = call.holds_replica;
  if (call.replica != nullptr && call.progress.output_length() >= call.suspicion.cleared_at) {
    call.suspicion = {};
    ShareReplica(call);
  }
  if (result.end) {
    if (result.end->ok()) class_pins_.MakeFinal(*call.class_pin);
    Finish(call, *result.end);
  } else if (is_current(result.lost_sequence)) {
    Requeue(call);
    waiting_.PlaceOne(call, std::bind_front(&Dispatcher::Place, this));
  } else if (result.order && is_current(result.order->sequence())) {
    call.replica->Send(call.sequence, *std::move(result.order));
  }
  if (held_replica && !call.holds_replica && waiting_.held_back()) PlaceWaiting();
}

bool Dispatcher::HasShareOfQueue(const Call& call) const {
  return options_.has_tenants && queue_shares_.WithinShare(call.key, options_.max_queue);
}

Choice Dispatcher::Choose(const Call& call, bool leaving_for_its_class) {
  const Generation& generation = call.generation();
  const bool is_new = call.fingerprint.empty();
  const std::string& own_class = ClassOf(call);
  std::string_view required = generation.required_fingerprint();
  if (required.empty() && (leaving_for_its_class || !generation.allows_other_class())) {
    required = own_class;
  }
  const auto check_fit = [&](const v1::ReplicaInfo& info) {
    return generation.CheckFits(info, call.progress.output_length());
  };
  return ChooseReplica(
      replicas_->all(),
      {.marks = generation.prompt_marks(),
       .last_fingerprint = own_class,
       .required_fingerprint = required,
       .check_fit = check_fit,
       .max_queue = is_new && !HasShareOfQueue(call) ? options_.max_queue : 0,
       .replay_tokens = call.moving || leaving_for_its_class ? call.progress.length() : 0,
       .suspect_group = call.suspicion.group,
       .avoid_leaving = (is_new && own_class.empty()) || leaving_for_its_class});
}

bool Dispatcher::Place(Call& call) {
  if (call.generation().blocked()) return true;
  const Clock::time_point now = Clock::now();
  const auto [replica, refusal] = Choose(call, /*leaving_for_its_class=*/false);
  if (refusal.ok()) {
    call.last_placed = now;
    if (replica != nullptr) Open(call, *replica);
    return replica != nullptr;
  }
  // A request that has begun, in this call or in another, waits for a replica like the one it lost.
  const bool lost_its_class = absl::IsFailedPrecondition(refusal) && !ClassOf(call).empty();
  if (call.fingerprint.empty() && !absl::IsUnavailable(refusal) && !lost_its_class) {
    Finish(call, refusal);
  } else if (now - call.last_placed > options_.replica_wait ||
             now + kDeadlineMargin > call.caller().deadline) {
    std::string message(refusal.message());
    if (absl::IsUnavailable(refusal)) message += " at " + absl::StrJoin(options_.workers, ", ");
    if (lost_its_class && call.generation().required_fingerprint().empty()) {
      message = absl::StrCat("the request began in the numeric class ", ClassOf(call),
                             ", which has no ready replica; send it again, or set "
                             "allow_other_class to let it go on in another");
    }
    Finish(call, absl::UnavailableError(message));
  }
  return true;
}

void Dispatcher::PlaceWaiting() { waiting_.PlaceAll(std::bind_front(&Dispatcher::Place, this)); }

void Dispatcher::Open(Call& call, Replica& replica) {
  waiting_.Remove(call);
  CountPlacement(replicas_->all(), replica);
  class_pins_.OnPlaced(*call.class_pin, replica.fingerprint);
  call.fingerprint = replica.fingerprint;
  call.replica = &replica;
  call.sequence = ++last_id_;
  replica.owners[call.sequence] = call.id;
  call.unstarted = true;
  ++replica.unstarted;
  call.replay_tokens = call.moving ? call.progress.length() : 0;
  replica.replay_tokens += call.replay_tokens;
  NewSequence sequence = {call.sequence, *replica.info, replica.fingerprint};
  if (call.suspicion.group != 0) {
    call.holds_replica = true;
    ++replica.suspects;
    replica.suspect_group = sequence.suspect_group = call.suspicion.group;
    replica.in_passes.insert(call.sequence);
    sequence.alone_until = call.suspicion.cleared_at;
  }
  call.input.new_sequence = std::move(sequence);
  RequestTurn(call);
}

// What has no other replica of its class stays, and is finished here.
void Dispatcher::MoveOff(Replica& replica) {
  for (const CallId id : replica.SortedOwners()) {
    Call& call = *calls_.at(id);
    Replica* other = Choose(call, /*leaving_for_its_class=*/true).replica;
    if (other == nullptr) continue;
    Requeue(call);
    CountMigration(call);
    if (!call.generation().blocked()) Open(call, *other);
  }
}

void Dispatcher::Watch(Call& call, Clock::time_point now) {
  if (!call.generation().blocked()) {
    call.last_reading = now;
    if (call.progress.short_of_credit && call.replica != nullptr) RequestTurn(call);
    return;
  }
  call.last_placed = now;
  // Its replica would be kept from all others for as long as it cannot go on.
  if (call.holds_replica) Requeue(call);
  if (now - call.last_reading > options_.slow_client_limit) {
    Finish(call, absl::ResourceExhaustedError(absl::StrCat("the client left its stream unread for ",
                                                           options_.slow_client_limit.count(),
                                                           " s (see --slow-client-seconds)")));
  }
}

void Dispatcher::Detach(Call& call) {
  if (call.replica == nullptr) return;
  MarkStarted(call);
  MarkReplayed(call);
  ShareReplica(call);
  class_pins_.OnDetached(*call.class_pin);
  call.input.new_sequence.reset();
  std::exchange(call.replica, nullptr)->Close(call.sequence);
}

void Dispatcher::Requeue(Call& call) {
  Detach(call);
  call.last_placed = Clock::now();
  waiting_.Add(call);
}

void Dispatcher::CountMigration(Call& call) {
  ++call.migrations;
  ledger_.CountMigration();
  call.moving = call.has_rows;
}

void Dispatcher::Finish(Call& call, const absl::Status& status) {
  ledger_.CountEnd(call, status);
  Detach(call);
  waiting_.Remove(call);
  if (std::exchange(call.queued, false)) queue_shares_.Remove(call.key);
  call_shares_.Remove(call.key);
  call.end = status;
  ++ending_calls_;
  RequestTurn(call);  // That keeps it alive.
  calls_.erase(CallId{call.id});
}

void Dispatcher::PublishReplicas() {
  std::set<std::string> classes;
  uint32_t context_length = 0;
  for (const Replica& replica : replicas_->all()) {
    if (!Takes(replica)) continue;
    classes.insert(replica.fingerprint);
    context_length = std::max(context_length, replica.info->context_length());
  }
  LOG_IF(WARNING, classes.size() > 1 && classes != classes_)
      << "the replicas are of " << classes.size()
      << " numeric classes, and cannot take over each other's requests: "
      << absl::StrJoin(classes, ", ");
  classes_ = std::move(classes);
  if (!classes_.empty()) context_length_ = context_length;
  if (on_ready_) on_ready_(!draining_ && !classes_.empty());
}

}  // namespace tandem
