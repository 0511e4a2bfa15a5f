#include "router/generation/dispatcher.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

// After this many crashes a request runs alone, and one more ends it.
constexpr int kCrashesOfASuspect = 2;
// A request that kills workers does so at the same token each time. So one that has got this much
// further is forgiven.
constexpr int kTokensToClear = 16;
// A request with no replica is told so this long before its deadline would say less.
constexpr std::chrono::milliseconds kDeadlineMargin(200);

bool Takes(const Replica& replica) { return replica.info && !replica.leaving(); }

// Each of these stops the call from counting for something on its replica.
void MarkStarted(Call& call) {
  call.replica->unstarted -= std::exchange(call.unstarted, false) ? 1 : 0;
}
void MarkReplayed(Call& call) {
  call.replica->replay_tokens -= std::exchange(call.replay_tokens, 0);
}
void ShareReplica(Call& call) {
  if (std::exchange(call.holds_replica, false)) call.replica->has_suspect = false;
}

}  // namespace

Dispatcher::Dispatcher(const ServedModel& model, DispatcherOptions options)
    : model_(model),
      options_(std::move(options)),
      mask_pool_(std::clamp<int>(std::thread::hardware_concurrency(), 2, 8)) {
  const LinkOptions link = {options_.worker_timeout, options_.cluster_tls};
  draft_workers_ =
      std::make_unique<DraftWorkers>(options_.draft_workers, link, options_.silence_limit,
                                     model.vocab_size, options_.has_tenants, mutex_);
  replicas_ = std::make_unique<ReplicaSet>(
      options_.workers, link, options_.silence_limit, mutex_,
      ReplicaSet::Handlers{
          .admit = std::bind_front(&Dispatcher::Admit, this),
          .on_change = std::bind_front(&Dispatcher::OnChange, this),
          .on_report = [this](CallId id,
                              const v1::Report& report) { Consume(calls_.at(id), report); },
          .on_lost = std::bind_front(&Dispatcher::OnLost, this)});
}

Dispatcher::~Dispatcher() {
  Stop();
  mask_pool_.Stop();
  replicas_->Close();
}

void Dispatcher::Start(std::function<void(bool)> on_ready) {
  const std::lock_guard lock(mutex_);
  on_ready_ = std::move(on_ready);
  PublishReadiness();
  ticker_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(ReplicaSet::kTickPeriod)) Tick();
  });
}

void Dispatcher::Drain() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
  PublishReadiness();
}

void Dispatcher::Stop() {
  ticker_ = {};
  const std::lock_guard lock(mutex_);
  on_ready_ = nullptr;
  for (auto next = calls_.begin(); next != calls_.end();) {
    Finish((next++)->second, absl::UnavailableError("the router is shutting down"));
  }
}

Dispatcher::CallId Dispatcher::Register(std::shared_ptr<ResponseSink> sink) {
  const std::lock_guard lock(mutex_);
  Call& call = calls_[++last_id_];
  call.id = last_id_;
  call.sink = std::move(sink);
  call.arrival = Clock::now();
  return call.id;
}

absl::Status Dispatcher::CheckRoom() const {
  const std::lock_guard lock(mutex_);
  if (draining_) return absl::UnavailableError("the router is shutting down");
  if (calls_.size() <= options_.max_requests) return absl::OkStatus();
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
  Call& call = found->second;
  if (!options_.draft_workers.empty() && job.speculation != v1::SPECULATION_UNSPECIFIED) {
    job.drafts.Add(draft_workers_->NewDrafter(job.prompt, call.sink->caller().tenant,
                                              job.speculation == v1::SPECULATION_ALWAYS,
                                              [this, &call] { Feed(call); }));
  }
  call.generation.emplace(std::move(job), model_, *call.sink, call.arrival);
  call.last_placed = call.last_reading = Clock::now();
  waiting_.insert(id);
  if (!paced_) paced_ = !Place(call);
  if (waiting_.size() > options_.max_queue && waiting_.contains(id)) {
    Finish(call, absl::ResourceExhaustedError(
                     absl::StrCat("the server is overloaded: ", options_.max_queue,
                                  " requests wait for a replica (see --max-queue)")));
  }
}

void Dispatcher::End(CallId id, const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  if (const auto found = calls_.find(id); found != calls_.end()) Finish(found->second, status);
}

v1::GetModelResponse Dispatcher::GetModel() const {
  const std::lock_guard lock(mutex_);
  v1::GetModelResponse model;
  model.set_name(model_.options.name);
  model.set_vocab_size(model_.vocab_size);
  for (const Replica& replica : replicas_->all()) {
    if (!Takes(replica)) continue;
    model.set_architecture(replica.info->architecture());
    model.set_context_length(std::max(model.context_length(), replica.info->context_length()));
    model.set_ready_replicas(model.ready_replicas() + 1);
    if (std::ranges::count(model.fingerprints(), replica.fingerprint) == 0) {
      model.add_fingerprints(replica.fingerprint);
    }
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
    Call& call = (next++)->second;
    if (call.generation) Watch(call, now);
  }
  PlaceWaiting();
  for (Replica& replica : replicas_->all()) {
    if (replica.leaving()) MoveOff(replica);
  }
}

// Without weights of its own to compare, a router holds replicas to those that it already uses.
absl::Status Dispatcher::Admit(const v1::ReplicaInfo& info) const {
  std::string weights = model_.identity.weights;
  for (const Replica& replica : replicas_->all()) {
    if (weights.empty() && replica.info) weights = replica.info->weights_hash();
  }
  const auto other = [](const auto&... how) {
    return absl::FailedPreconditionError(absl::StrCat("it serves another model: ", how...));
  };
  if (info.vocab_size() != model_.vocab_size) {
    return other("it has ", info.vocab_size(), " tokens and this router's has ", model_.vocab_size);
  }
  if (!info.shape().empty() && info.shape() != model_.identity.shape) {
    return other("it has ", info.shape(), " and this router's has ", model_.identity.shape);
  }
  if (!info.weights_hash().empty() && !weights.empty() && info.weights_hash() != weights) {
    return other("its weights have the hash ", info.weights_hash(), ", not ", weights);
  }
  return CheckTenants(info, options_.has_tenants);
}

void Dispatcher::OnChange(Replica& replica) {
  replica.fingerprint = absl::StrCat(replica.info->numeric_class(), "-", model_.text_hash);
  PublishReadiness();
  PlaceWaiting();
}

void Dispatcher::OnLost(Replica& replica) {
  for (const CallId id : replica.SortedOwners()) {
    Call& call = calls_.at(id);
    const bool was_alone = call.holds_replica;
    Uproot(call);
    if (replica.leaving()) continue;
    ++call.crashes;
    call.cleared_at = call.generation->output_length() + kTokensToClear;
    if (was_alone) {
      Finish(call, absl::InternalError(absl::StrCat(
                       call.crashes,
                       " replicas died while they ran this request, the last with it alone")));
    }
  }
  PublishReadiness();
  PlaceWaiting();
}

void Dispatcher::Consume(Call& call, const v1::Report& report) {
  Generation& generation = *call.generation;
  const int before = generation.output_length();
  const absl::StatusOr<bool> in_step = generation.Consume(report);
  ledger_.CountTokens(call, generation.output_length() - before);
  const bool frees_replica = call.replay_tokens > 0 || call.holds_replica;
  MarkStarted(call);
  if (report.rows_size() > 0) {
    MarkReplayed(call);
    call.moving = false;
  }
  if (generation.output_length() >= call.cleared_at) {
    call.crashes = 0;
    ShareReplica(call);
  }
  if (!in_step.ok() || generation.finished()) {
    Finish(call, in_step.status());
  } else if (*in_step) {
    Feed(call);
  } else {
    Detach(call);
    if (!paced_) paced_ = !Place(call);
  }
  if (paced_ && frees_replica) PlaceWaiting();
}

Choice Dispatcher::Choose(const Call& call, bool leaving_for_its_class) {
  const Generation& generation = *call.generation;
  const bool is_new = generation.fingerprint().empty();
  const auto check_fit = [&](const v1::ReplicaInfo& info) { return generation.CheckFits(info); };
  return ChooseReplica(
      replicas_->all(),
      {.marks = generation.prompt_marks(),
       .last_fingerprint = generation.fingerprint(),
       .required_fingerprint =
           leaving_for_its_class ? generation.fingerprint() : generation.required_fingerprint(),
       .check_fit = check_fit,
       .max_queue = is_new ? options_.max_queue : 0,
       .replay_tokens = call.moving || leaving_for_its_class ? generation.length() : 0,
       .suspect = call.crashes >= kCrashesOfASuspect,
       .avoid_leaving = is_new || leaving_for_its_class});
}

bool Dispatcher::Place(Call& call) {
  if (call.generation->blocked()) return true;
  const Clock::time_point now = Clock::now();
  const auto [replica, refusal] = Choose(call, /*leaving_for_its_class=*/false);
  if (refusal.ok()) {
    call.last_placed = now;
    if (replica != nullptr) Open(call, *replica);
    return replica != nullptr;
  }
  // One that has started waits for a replica like the one that it lost.
  if (call.generation->fingerprint().empty() && !absl::IsUnavailable(refusal)) {
    Finish(call, refusal);
  } else if (now - call.last_placed > options_.replica_wait ||
             now + kDeadlineMargin > call.sink->caller().deadline) {
    const std::string where =
        absl::IsUnavailable(refusal) ? " at " + absl::StrJoin(options_.workers, ", ") : "";
    Finish(call, absl::UnavailableError(absl::StrCat(refusal.message(), where)));
  }
  return true;
}

void Dispatcher::PlaceWaiting() {
  paced_ = false;
  for (auto next = waiting_.begin(); next != waiting_.end() && !paced_;) {
    paced_ = !Place(calls_.at(*next++));
  }
}

void Dispatcher::Open(Call& call, Replica& replica) {
  Generation& generation = *call.generation;
  std::optional<v1::OpenOrder> open = generation.Open(*replica.info, replica.fingerprint);
  if (!open) return Finish(call, absl::OkStatus());
  waiting_.erase(call.id);
  CountPlacement(replicas_->all(), replica);
  call.replica = &replica;
  call.sequence = ++last_id_;
  replica.owners[call.sequence] = call.id;
  call.unstarted = true;
  ++replica.unstarted;
  call.replay_tokens = call.moving ? generation.length() : 0;
  replica.replay_tokens += call.replay_tokens;
  if (call.crashes >= kCrashesOfASuspect) {
    call.holds_replica = replica.has_suspect = true;
    open->set_alone_until(call.cleared_at);
  }
  open->set_tenant(call.sink->caller().tenant);
  v1::Order order;
  *order.mutable_open() = *std::move(open);
  replica.Send(call.sequence, std::move(order));
  Feed(call);
}

// What has no other replica of its class stays, and is finished here.
void Dispatcher::MoveOff(Replica& replica) {
  for (const CallId id : replica.SortedOwners()) {
    Call& call = calls_.at(id);
    Replica* other = Choose(call, /*leaving_for_its_class=*/true).replica;
    if (other == nullptr) continue;
    Uproot(call);
    if (!call.generation->blocked()) Open(call, *other);
  }
}

// Gives the worker what it needs to go on.
void Dispatcher::Feed(Call& call) {
  if (call.replica == nullptr) return;
  if (std::optional<v1::StepOrder> step = call.generation->NextStep()) {
    v1::Order order;
    *order.mutable_step() = *std::move(step);
    call.replica->Send(call.sequence, std::move(order));
  }
  if (std::shared_ptr<ConstrainedSampler> sampler = call.generation->TakeMaskRequest()) {
    mask_pool_.Post([this, id = call.id, sampler = std::move(sampler)] {
      std::vector<uint32_t> mask = sampler->NextMask();
      const std::lock_guard lock(mutex_);
      if (const auto found = calls_.find(id); found != calls_.end()) {
        found->second.generation->SetMask(std::move(mask));
        Feed(found->second);
      }
    });
  }
}

void Dispatcher::Watch(Call& call, Clock::time_point now) {
  if (!call.generation->blocked()) {
    call.last_reading = now;
    if (call.generation->short_of_credit()) Feed(call);
    return;
  }
  call.last_placed = now;
  // Its replica would be kept from all others for as long as it cannot go on.
  if (call.holds_replica) Detach(call);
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
  std::exchange(call.replica, nullptr)->Close(call.sequence);
  call.last_placed = Clock::now();
  waiting_.insert(call.id);
}

void Dispatcher::Uproot(Call& call) {
  Detach(call);
  call.generation->CountMigration();
  ledger_.CountMigration();
  call.moving = call.first_token.has_value();
}

void Dispatcher::Finish(Call& call, const absl::Status& status) {
  ledger_.CountEnd(call, status);
  Detach(call);
  waiting_.erase(call.id);
  call.sink->OnDone(status);
  calls_.erase(CallId{call.id});
}

void Dispatcher::PublishReadiness() const {
  if (on_ready_) on_ready_(!draining_ && std::ranges::any_of(replicas_->all(), Takes));
}

}  // namespace tandem
