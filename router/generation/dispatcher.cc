#include "router/generation/dispatcher.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace tandem {
namespace {

constexpr std::chrono::milliseconds kTickPeriod(50);

}  // namespace

Dispatcher::Dispatcher(const ServedModel& model, DispatcherOptions options)
    : model_(model),
      options_(std::move(options)),
      draft_workers_(options_.draft_workers, model.vocab_size, options_.worker_timeout, mutex_),
      replicas_(options_.workers.size()),
      mask_pool_(std::clamp<int>(std::thread::hardware_concurrency(), 2, 8)) {
  for (size_t i = 0; i < replicas_.size(); ++i) {
    Replica& replica = replicas_[i];
    replica.address = options_.workers[i];
    replica.link = std::make_unique<ReplicaLink>(
        replica.address, options_.worker_timeout,
        ReplicaLink::Handlers{std::bind_front(&Dispatcher::OnResponse, this, std::ref(replica)),
                              std::bind_front(&Dispatcher::OnLost, this, std::ref(replica))});
  }
}

Dispatcher::~Dispatcher() {
  Stop();
  mask_pool_.Stop();
  for (Replica& replica : replicas_) replica.link = nullptr;
}

void Dispatcher::Start(std::function<void(bool)> on_ready) {
  const std::lock_guard lock(mutex_);
  on_ready_ = std::move(on_ready);
  PublishReadiness();
  ticker_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kTickPeriod)) Tick();
  });
}

void Dispatcher::Stop() {
  ticker_ = {};
  const std::lock_guard lock(mutex_);
  on_ready_ = nullptr;
  while (!calls_.empty()) {
    Finish(calls_.begin()->second, absl::UnavailableError("the router is shutting down"));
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
    job.drafts.Add(draft_workers_.NewDrafter(job.prompt, job.speculation == v1::SPECULATION_ALWAYS,
                                             [this, &call] { Feed(call); }));
  }
  call.generation.emplace(std::move(job), model_, *call.sink, call.arrival);
  call.last_placed = call.last_reading = Clock::now();
  Place(call);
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
  for (const Replica& replica : replicas_) {
    if (!replica.info) continue;
    model.set_architecture(replica.info->architecture());
    model.set_context_length(std::max(model.context_length(), replica.info->context_length()));
    model.set_ready_replicas(model.ready_replicas() + 1);
    if (std::ranges::count(model.fingerprints(), replica.fingerprint) == 0) {
      model.add_fingerprints(replica.fingerprint);
    }
  }
  return model;
}

void Dispatcher::OnResponse(Replica& replica, const v1::SessionResponse& response) {
  const std::lock_guard lock(mutex_);
  if (response.has_replica() && !replica.info) Welcome(replica, response.replica());
  for (const v1::Report& report : response.reports()) {
    // A sequence that was closed may still report what it had run ahead on.
    const auto found = replica.calls.find(report.sequence());
    if (found != replica.calls.end()) Consume(calls_.at(found->second), report);
  }
}

void Dispatcher::OnLost(Replica& replica, const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(replica.info, std::nullopt) || !on_ready_) return;
  LOG(WARNING) << "lost the worker at " << replica.address << ": " << status.message();
  for (const auto [sequence, id] : std::exchange(replica.calls, {})) {
    Call& call = calls_.at(id);
    call.replica = nullptr;
    call.generation->CountMigration();
  }
  PublishReadiness();
  ForEachGeneration(&Dispatcher::Place);
}

void Dispatcher::Tick() {
  for (const Replica& replica : replicas_) replica.link->Connect();
  draft_workers_.Connect();
  const std::lock_guard lock(mutex_);
  ForEachGeneration(&Dispatcher::Watch);
}

void Dispatcher::Welcome(Replica& replica, const v1::ReplicaInfo& info) {
  if (info.vocab_size() != model_.vocab_size) {
    LOG(ERROR) << "the worker at " << replica.address << " serves another model: it has "
               << info.vocab_size() << " tokens and this router's has " << model_.vocab_size;
    return;
  }
  replica.info = info;
  replica.fingerprint = absl::StrCat(info.numeric_class(), "-", model_.text_hash);
  PublishReadiness();
  ForEachGeneration(&Dispatcher::Place);
}

void Dispatcher::Consume(Call& call, const v1::Report& report) {
  const absl::StatusOr<bool> in_step = call.generation->Consume(report);
  if (!in_step.ok() || call.generation->finished()) return Finish(call, in_step.status());
  if (*in_step) return Feed(call);
  Detach(call);
  Place(call);
}

void Dispatcher::Place(Call& call) {
  Generation& generation = *call.generation;
  if (call.replica != nullptr || generation.blocked()) return;
  const absl::StatusOr<Replica*> chosen = Choose(generation);
  if (!chosen.ok()) {
    // One that has started waits for a replica like the one that it lost.
    const bool started = !generation.fingerprint().empty();
    if (!started && !absl::IsUnavailable(chosen.status())) return Finish(call, chosen.status());
    if (Clock::now() - call.last_placed > options_.replica_wait) {
      Finish(call, absl::UnavailableError(chosen.status().message()));
    }
    return;
  }
  Replica& replica = **chosen;
  std::optional<v1::OpenOrder> open = generation.Open(*replica.info, replica.fingerprint);
  if (!open) return Finish(call, absl::OkStatus());
  call.replica = &replica;
  call.sequence = ++last_id_;
  replica.calls[call.sequence] = call.id;
  v1::Order order;
  order.set_sequence(call.sequence);
  *order.mutable_open() = *std::move(open);
  replica.link->Send(std::move(order));
  Feed(call);
}

// The least busy replica that fits, of the class that the generation ran on if there is one.
absl::StatusOr<Dispatcher::Replica*> Dispatcher::Choose(const Generation& generation) {
  const auto cost = [&](const Replica& replica) {
    return std::tuple(replica.fingerprint != generation.fingerprint(), replica.calls.size());
  };
  const std::string& required = generation.required_fingerprint();
  Replica* best = nullptr;
  absl::Status refusal;
  for (Replica& replica : replicas_) {
    if (!replica.info) continue;
    if (!required.empty() && required != replica.fingerprint) {
      refusal.Update(absl::FailedPreconditionError(absl::StrCat(
          "no ready replica has the fingerprint asked for; one has ", replica.fingerprint)));
    } else if (const absl::Status fits = generation.CheckFits(*replica.info); !fits.ok()) {
      refusal = fits;
    } else if (best == nullptr || cost(replica) < cost(*best)) {
      best = &replica;
    }
  }
  if (best != nullptr) return best;
  if (!refusal.ok()) return refusal;
  return absl::UnavailableError(
      absl::StrCat("no worker is ready at ", absl::StrJoin(options_.workers, ", ")));
}

// Gives the worker what it needs to go on.
void Dispatcher::Feed(Call& call) {
  if (call.replica == nullptr) return;
  if (std::optional<v1::StepOrder> step = call.generation->NextStep()) {
    v1::Order order;
    order.set_sequence(call.sequence);
    *order.mutable_step() = *std::move(step);
    call.replica->link->Send(std::move(order));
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

void Dispatcher::Watch(Call& call) {
  const Clock::time_point now = Clock::now();
  const bool blocked = call.generation->blocked();
  if (!blocked) call.last_reading = now;
  if (call.replica != nullptr || blocked) call.last_placed = now;
  if (now - call.last_reading > options_.slow_client_limit) {
    return Finish(call, absl::ResourceExhaustedError(absl::StrCat(
                            "the client left its stream unread for ",
                            options_.slow_client_limit.count(), " s (see --slow-client-seconds)")));
  }
  Feed(call);
  Place(call);
}

void Dispatcher::Detach(Call& call) {
  Replica* replica = std::exchange(call.replica, nullptr);
  if (replica == nullptr) return;
  replica->calls.erase(call.sequence);
  v1::Order order;
  order.set_sequence(call.sequence);
  order.mutable_close();
  replica->link->Send(std::move(order));
}

void Dispatcher::Finish(Call& call, const absl::Status& status) {
  Detach(call);
  call.sink->OnDone(status);
  calls_.erase(CallId{call.id});
}

void Dispatcher::ForEachGeneration(void (Dispatcher::*visit)(Call&)) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    Call& call = (next++)->second;
    if (call.generation) (this->*visit)(call);
  }
}

void Dispatcher::PublishReadiness() const {
  if (!on_ready_) return;
  on_ready_(
      std::ranges::any_of(replicas_, [](const Replica& one) { return one.info.has_value(); }));
}

}  // namespace tandem
