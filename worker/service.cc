#include "worker/service.h"

#include <deque>
#include <utility>

namespace tandem {
namespace {

class Refusal : public grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse> {
 public:
  Refusal() { Finish({grpc::StatusCode::UNAVAILABLE, "the replica has failed"}); }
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

  // The service's mutex must be held.
  void Write(v1::SessionResponse response) {
    queue_.push_back(std::move(response));
    if (queue_.size() == 1) StartWrite(&queue_.front());
  }

  void OnReadDone(bool ok) override {
    if (ok) {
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
  bool ended_ = false;
};

WorkerService::WorkerService(const LoadedEngine& loaded, std::function<bool()> sound)
    : sound_(std::move(sound)),
      scheduler_(*loaded.engine, inbox_, std::bind_front(&WorkerService::Send, this)) {
  const EngineInfo& info = loaded.engine->info();
  v1::ReplicaInfo& replica = *greeting_.mutable_replica();
  replica.set_architecture(info.architecture);
  replica.set_vocab_size(info.vocab_size);
  replica.set_context_length(info.context_length);
  replica.set_cache_tokens(info.cache_tokens);
  replica.set_numeric_class(loaded.numeric_class);
  replica.set_draft_block(info.draft_block);
  thread_ = std::thread([this] { scheduler_.Run(); });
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

grpc::ServerBidiReactor<v1::SessionRequest, v1::SessionResponse>* WorkerService::Session(
    grpc::CallbackServerContext* context) {
  const std::lock_guard lock(mutex_);
  if (closed_) return new Refusal;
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
  if (!sound_()) return;
  const std::lock_guard lock(mutex_);
  const auto found = streams_.find(session);
  if (found != streams_.end()) found->second->Write(std::move(response));
}

}  // namespace tandem
