#include "worker/service/service.h"

#include <atomic>
#include <cstdlib>
#include <deque>
#include <utility>

#include "absl/log/log.h"
#include "proto/runtime/metrics.h"
#include "worker/service/replica_info.h"

namespace tandem {
namespace {

constexpr std::chrono::milliseconds kBeatPeriod(100);
// Routers too old to hang up get this long to read their last reports.
constexpr int kIdleBeatsToLeave = 20;
constexpr size_t kLongQueue = 64;

class Refusal : public grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse> {
 public:
  Refusal() { Finish({grpc::StatusCode::UNAVAILABLE, "the replica takes no new work"}); }
  void OnDone() override { delete this; }
};

}  // namespace

// Deletes itself when gRPC is done with it. Credit bounds what its queue can hold.
class WorkerService::Stream
    : public grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse> {
 public:
  Stream(WorkerService& service, grpc::CallbackServerContext& context, SessionId id)
      : service_(service), context_(context), id_(id) {
    StartRead(&request_);
  }

  void Cancel() { context_.TryCancel(); }
  // One that is not reading gets few. The service's mutex must be held.
  bool wants_pulse() const { return watching_ && queue_.size() < kLongQueue; }

  // The service's mutex must be held.
  void Write(v1::SessionResponse response) {
    queue_.push_back(std::move(response));
    if (queue_.size() == 1) StartWrite(&queue_.front());
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      if (request_.watch()) watching_ = true;
      service_.inbox_.Post({id_, std::exchange(request_, {})});
      StartRead(&request_);
      return;
    }
    service_.inbox_.Post({id_, std::nullopt});
    const std::lock_guard lock(service_.mutex_);
    service_.streams_.erase(id_);
    ended_ = true;
    if (queue_.empty()) Finish(grpc::Status::OK);
  }

  // A failed write fails the pending read too.
  void OnWriteDone(bool /*ok*/) override {
    const std::lock_guard lock(service_.mutex_);
    queue_.pop_front();
    if (ended_) {
      Finish(grpc::Status::OK);
    } else if (!queue_.empty()) {
      StartWrite(&queue_.front());
    }
  }

  void OnDone() override { delete this; }

 private:
  WorkerService& service_;
  grpc::CallbackServerContext& context_;
  const SessionId id_;
  v1::SessionRequest request_;
  std::deque<v1::SessionResponse> queue_;  // The first is being written.
  std::atomic<bool> watching_ = false;
  bool ended_ = false;
};

WorkerService::WorkerService(const LoadedEngine& loaded, Options options)
    : engine_(*loaded.engine),
      backend_(loaded.engine->backend()),
      options_(std::move(options)),
      stall_watch_(options_.stall_limit / kBeatPeriod),
      scheduler_(*loaded.engine, inbox_, std::bind_front(&WorkerService::Send, this),
                 /*paces_prompts=*/true) {
  *greeting_.mutable_replica() = DescribeReplica(loaded, options_.identity);
  thread_ = std::thread([this] { scheduler_.Run(); });
  heart_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kBeatPeriod)) Beat();
  });
}

WorkerService::~WorkerService() {
  inbox_.Close();
  thread_.join();
}

void WorkerService::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  for (const auto& [session, stream] : streams_) stream->Cancel();
}

void WorkerService::Drain() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
}

bool WorkerService::drained() const {
  const std::lock_guard lock(mutex_);
  return streams_.empty() || idle_beats_ >= kIdleBeatsToLeave;
}

bool WorkerService::accepting() const {
  const std::lock_guard lock(mutex_);
  return !closed_ && !draining_ && !stall_watch_.stalled();
}

bool WorkerService::stalled() const {
  const std::lock_guard lock(mutex_);
  return stall_watch_.stalled();
}

std::string WorkerService::Metrics() const {
  const v1::GetLoadResponse load = scheduler_.load();
  MetricsPage page;
  page.AddLoad(load.running_sequences(), load.waiting_sequences(),
               static_cast<double>(scheduler_.census().held_tokens) / load.cache_tokens());
  page.Gauge("tandem_cache_tokens", "The size of the cache.", load.cache_tokens());
  page.Gauge("tandem_prefix_tokens", "Positions in the prefix cache.", load.prefix_tokens());
  page.Counter("tandem_passes_total", "Forward passes.", load.passes());
  page.Counter("tandem_preemptions_total", "Sequences dropped for room.", load.preemptions());
  return page.text();
}

void WorkerService::Beat() {
  if (const absl::Status health = backend_.health(); !health.ok()) {
    Close();
    return options_.on_device_failure(health);
  }
  const Scheduler::Census census = scheduler_.census();
  const std::lock_guard lock(mutex_);
  const bool was_stalled = stall_watch_.stalled();
  stall_watch_.Beat(scheduler_.in_step(), engine_.progress() + census.steps);
  idle_beats_ = draining_ && census.all.sequences == 0 ? idle_beats_ + 1 : 0;
  if (stall_watch_.hopeless()) {
    LOG(ERROR) << "a pass is stuck for good; exiting (see --stall-seconds)";
    std::_Exit(1);
  }
  if (stall_watch_.stalled()) {
    LOG_IF(ERROR, !was_stalled) << "a pass has made no progress for "
                                << options_.stall_limit.count()
                                << " s; giving up its streams (see --stall-seconds)";
    for (const auto& [session, stream] : streams_) stream->Cancel();
    return;
  }
  for (const auto& [session, stream] : streams_) {
    if (!stream->wants_pulse()) continue;
    const auto found = census.by_session.find(session);
    const Scheduler::Count own =
        found != census.by_session.end() ? found->second : Scheduler::Count();
    v1::SessionResponse response;
    v1::Pulse& pulse = *response.mutable_pulse();
    pulse.set_others(census.all.sequences - own.sequences);
    pulse.set_others_waiting(census.all.waiting - own.waiting);
    pulse.set_held_tokens(census.held_tokens);
    pulse.set_draining(draining_);
    stream->Write(std::move(response));
  }
}

grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse>* WorkerService::Session(
    grpc::CallbackServerContext* context) {
  const std::lock_guard lock(mutex_);
  if (closed_ || draining_ || stall_watch_.stalled()) return new Refusal;
  auto* stream = new Stream(*this, *context, ++last_session_);
  streams_[last_session_] = stream;
  stream->Write(greeting_);
  return stream;
}

grpc::ServerUnaryReactor* WorkerService::GetLoad(grpc::CallbackServerContext* context,
                                                 const v1::GetLoadRequest* /*request*/,
                                                 v1::GetLoadResponse* response) {
  *response = scheduler_.load();
  grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
  reactor->Finish(grpc::Status::OK);
  return reactor;
}

void WorkerService::Send(SessionId session, v1::SessionResponse response) {
  // A device's failure is no fault of the requests, which another replica can still serve.
  if (!options_.sound() || !backend_.health().ok()) return;
  const std::lock_guard lock(mutex_);
  const auto found = streams_.find(session);
  if (found != streams_.end()) found->second->Write(std::move(response));
}

}  // namespace tandem
