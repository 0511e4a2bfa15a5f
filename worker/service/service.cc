#include "worker/service/service.h"

#include <cstdlib>
#include <deque>
#include <utility>

#include "absl/log/log.h"
#include "proto/runtime/metrics.h"

namespace tandem {
namespace {

constexpr std::chrono::milliseconds kHeartbeatPeriod(100);
// A router with this many responses unsent is not reading, and gets no more heartbeats.
constexpr size_t kMaxQueueForHeartbeat = 64;

class RefusedSession : public grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse> {
 public:
  RefusedSession() { Finish({grpc::StatusCode::UNAVAILABLE, "the replica takes no new work"}); }
  void OnDone() override { delete this; }
};

}  // namespace

// The gRPC stream of one session. It deletes itself when gRPC is done with it. Its queue cannot
// grow without bound, since a sequence stops when the router grants it no more credit.
class WorkerService::SessionStream
    : public grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse> {
 public:
  SessionStream(WorkerService& service, grpc::CallbackServerContext& context, SessionId id)
      : service_(service), context_(context), id_(id) {
    service_.inbox_.Post({id_, Inbox::Kind::kOpened});
    StartRead(&request_);
  }

  void Cancel() { context_.TryCancel(); }

  // The service's mutex must be held for these two.
  bool wants_heartbeat() const {
    service_.mutex_.AssumeHeld();
    return queue_.size() < kMaxQueueForHeartbeat;
  }
  void Write(v1::SessionResponse response) {
    service_.mutex_.AssumeHeld();
    queue_.push_back(std::move(response));
    if (queue_.size() == 1) StartWrite(&queue_.front());
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      service_.inbox_.Post({id_, Inbox::Kind::kRequest, std::exchange(request_, {})});
      StartRead(&request_);
      return;
    }
    service_.inbox_.Post({id_, Inbox::Kind::kClosed});
    const MutexLock lock(service_.mutex_);
    service_.streams_.erase(id_);
    ended_ = true;
    if (queue_.empty()) Finish(grpc::Status::OK);
  }

  // A failed write fails the pending read too.
  void OnWriteDone(bool /*ok*/) override {
    const MutexLock lock(service_.mutex_);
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
  // The first response is being written.
  std::deque<v1::SessionResponse> queue_ ABSL_GUARDED_BY(service_.mutex_);
  bool ended_ ABSL_GUARDED_BY(service_.mutex_) = false;
};

WorkerService::WorkerService(Engine& engine, std::unique_ptr<VersionKeeper> versions,
                             Options options)
    : engine_(engine),
      backend_(engine.backend()),
      options_(std::move(options)),
      stall_watch_(options_.stall_limit / kHeartbeatPeriod),
      versions_(std::move(versions)),
      scheduler_(engine, inbox_, std::bind_front(&WorkerService::Send, this),
                 {.paces_prompts = true, .versions = versions_.get()}) {
  versions_->Start({.broadcast = std::bind_front(&WorkerService::Broadcast, this),
                    .wake = [this] { inbox_.Post({0, Inbox::Kind::kWake}); }});
  scheduler_thread_ = std::thread([this] { scheduler_.Run(); });
  ticker_ = std::jthread([this](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(kHeartbeatPeriod)) Tick();
  });
}

WorkerService::~WorkerService() {
  inbox_.Close();
  scheduler_thread_.join();
}

void WorkerService::Close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  for (const auto& [session, stream] : streams_) stream->Cancel();
}

void WorkerService::Drain() {
  const MutexLock lock(mutex_);
  draining_ = true;
}

bool WorkerService::drained() const {
  const MutexLock lock(mutex_);
  return streams_.empty();
}

bool WorkerService::accepting() const {
  const MutexLock lock(mutex_);
  return !closed_ && !draining_ && !stall_watch_.stalled();
}

bool WorkerService::stalled() const {
  const MutexLock lock(mutex_);
  return stall_watch_.stalled();
}

std::string WorkerService::Metrics() const {
  const SchedulerLoad load = scheduler_.load();
  MetricsPage page;
  page.AddLoad(load.running, load.waiting,
               static_cast<double>(load.held_tokens) / load.cache_tokens);
  page.Gauge("tandem_cache_tokens", "The size of the cache.", load.cache_tokens);
  page.Gauge("tandem_free_tokens", "Positions that nothing holds.", load.free_tokens);
  page.Gauge("tandem_prefix_tokens", "Positions in the prefix cache.", load.prefix_tokens);
  page.Counter("tandem_passes_total", "Forward passes.", load.passes);
  page.Counter("tandem_preemptions_total", "Sequences dropped for room.", load.preemptions);
  return page.text();
}

void WorkerService::Tick() {
  if (const absl::Status health = backend_.health(); !health.ok()) {
    Close();
    return options_.on_device_failure(health);
  }
  const SchedulerLoad load = scheduler_.load();
  const MutexLock lock(mutex_);
  const bool was_stalled = stall_watch_.stalled();
  stall_watch_.Tick(scheduler_.in_step(), engine_.progress() + load.steps);
  if (stall_watch_.needs_restart()) {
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
    if (!stream->wants_heartbeat()) continue;
    const auto found = load.by_session.find(session);
    const SchedulerLoad::Count own =
        found != load.by_session.end() ? found->second : SchedulerLoad::Count();
    v1::SessionResponse response;
    v1::Heartbeat& heartbeat = *response.mutable_heartbeat();
    heartbeat.set_others(load.running + load.waiting - own.sequences);
    heartbeat.set_others_waiting(load.waiting - own.waiting);
    heartbeat.set_held_tokens(load.held_tokens);
    heartbeat.set_draining(draining_);
    stream->Write(std::move(response));
  }
}

grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse>* WorkerService::Session(
    grpc::CallbackServerContext* context) {
  const MutexLock lock(mutex_);
  if (closed_ || draining_ || stall_watch_.stalled()) return new RefusedSession;
  auto* stream = new SessionStream(*this, *context, ++last_session_);
  streams_[last_session_] = stream;
  stream->Write(greeting_);
  return stream;
}

void WorkerService::Broadcast(const v1::SessionResponse& news) {
  if (!options_.sound() || !backend_.health().ok()) return;
  const MutexLock lock(mutex_);
  if (news.has_replica()) *greeting_.mutable_replica() = news.replica();
  *greeting_.mutable_holdings() = news.holdings();
  for (const auto& [session, stream] : streams_) stream->Write(news);
}

void WorkerService::Send(SessionId session, v1::SessionResponse response) {
  // A device's failure is no fault of the requests, which another replica can still serve.
  if (!options_.sound() || !backend_.health().ok()) return;
  const MutexLock lock(mutex_);
  const auto found = streams_.find(session);
  if (found != streams_.end()) found->second->Write(std::move(response));
}

}  // namespace tandem
