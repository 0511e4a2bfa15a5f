#include "router/api/grpc_service.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "router/api/write_starter.h"
#include "tandem/v1/inference.grpc.pb.h"

namespace tandem {
namespace {

// A status travels in a header, and clients refuse headers of more than a few kilobytes.
constexpr size_t kMaxMessageBytes = 2000;
constexpr std::chrono::years kNoDeadline(1);

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()),
          std::string(status.message().substr(0, kMaxMessageBytes))};
}

Caller Identify(const Inference& inference, grpc::CallbackServerContext& context) {
  const auto header = [&](const char* name) {
    const auto found = context.client_metadata().find(name);
    if (found == context.client_metadata().end()) return std::string_view();
    return std::string_view(found->second.data(), found->second.size());
  };
  Caller caller = inference.Identify(header("authorization"), header("x-request-id"));
  context.AddTrailingMetadata("x-request-id", caller.request_id);
  const auto left = context.deadline() - std::chrono::system_clock::now();
  if (left < kNoDeadline) caller.deadline = std::chrono::steady_clock::now() + left;
  return caller;
}

// A Generate call of either kind, owned jointly by gRPC and the router. A deadline reaches it as a
// cancellation.
template <class Reactor>
class GenerateCall : public Reactor, public ResponseSink {
 public:
  explicit GenerateCall(Caller caller) : ResponseSink(std::move(caller)) {}

  template <class Call>
  static Reactor* Start(const std::shared_ptr<Call>& call, Inference& inference,
                        const v1::GenerateRequest& request) {
    call->self_ = call;
    call->cancel_ = inference.Generate(request, call);
    return call.get();
  }

  void OnCancel() override { cancel_(); }
  void OnDone() override { self_ = nullptr; }
  using ResponseSink::OnDone;

 private:
  std::shared_ptr<GenerateCall> self_;
  CancelFunction cancel_;
};

class UnaryCall : public GenerateCall<grpc::ServerUnaryReactor> {
 public:
  UnaryCall(Caller caller, v1::GenerateResponse& reply)
      : GenerateCall(std::move(caller)), reply_(reply) {}

  using GenerateCall::OnDone;
  void OnResponse(v1::GenerateResponse piece) override { AppendResponse(std::move(piece), reply_); }
  void OnDone(absl::Status status) override { Finish(ToGrpc(status)); }
  size_t backlog() const override { return 0; }

 private:
  v1::GenerateResponse& reply_;
};

class StreamCall : public GenerateCall<grpc::ServerWriteReactor<v1::GenerateResponse>>,
                   public WriteStarter::Stream,
                   public std::enable_shared_from_this<StreamCall> {
 public:
  StreamCall(Caller caller, grpc::CallbackServerContext& context, WriteStarter& starter)
      : GenerateCall(std::move(caller)), context_(context), starter_(starter) {}

  using GenerateCall::OnDone;

  void OnResponse(v1::GenerateResponse piece) override {
    const std::lock_guard lock(mutex_);
    if (broken_) return;
    const size_t bytes = piece.ByteSizeLong();
    backlog_ += bytes;
    queue_.emplace_back(std::move(piece), bytes);
    Wake();
  }

  void OnDone(absl::Status status) override {
    const std::lock_guard lock(mutex_);
    // A status would wait behind the data that this client does not read.
    if (absl::IsResourceExhausted(status) && !queue_.empty()) context_.TryCancel();
    status_ = std::move(status);
    Wake();
  }

  size_t backlog() const override { return backlog_; }

  void OnWriteDone(bool ok) override {
    {
      const std::lock_guard lock(mutex_);
      backlog_ -= queue_.front().second;
      queue_.pop_front();
      broken_ = !ok;
      if (broken_) queue_.clear();
    }
    StartWriting();
  }

  // The lock is not held for gRPC's work, which the router would have to wait for.
  void StartWriting() override {
    std::unique_lock lock(mutex_);
    if (!queue_.empty()) {
      const v1::GenerateResponse* piece = &queue_.front().first;
      grpc::WriteOptions options;
      // The first write carries the headers and ends only once they are sent, which a hint defers.
      const bool first = !std::exchange(started_, true);
      if (!first && queue_.size() > 1) options.set_buffer_hint();
      lock.unlock();
      StartWrite(piece, options);
    } else if (status_) {
      lock.unlock();
      Finish(ToGrpc(*status_));
    } else {
      writing_ = false;
    }
  }

 private:
  void Wake() {
    if (!std::exchange(writing_, true)) starter_.Post(shared_from_this());
  }

  grpc::CallbackServerContext& context_;
  WriteStarter& starter_;
  std::mutex mutex_;
  std::deque<std::pair<v1::GenerateResponse, size_t>> queue_;  // The first is being written.
  std::atomic<size_t> backlog_ = 0;
  std::optional<absl::Status> status_;
  bool writing_ = false;  // Or about to.
  bool started_ = false;
  bool broken_ = false;
};

class Service : public v1::InferenceService::CallbackService {
 public:
  explicit Service(Inference& inference) : inference_(inference) {}

  grpc::ServerUnaryReactor* Generate(grpc::CallbackServerContext* context,
                                     const v1::GenerateRequest* request,
                                     v1::GenerateResponse* reply) override {
    return UnaryCall::Start(std::make_shared<UnaryCall>(Identify(inference_, *context), *reply),
                            inference_, *request);
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* StreamGenerate(
      grpc::CallbackServerContext* context, const v1::GenerateRequest* request) override {
    return StreamCall::Start(std::make_shared<StreamCall>(Identify(inference_, *context), *context,
                                                          starters_[++streams_ % starters_.size()]),
                             inference_, *request);
  }

  grpc::ServerUnaryReactor* Tokenize(grpc::CallbackServerContext* context,
                                     const v1::TokenizeRequest* request,
                                     v1::TokenizeResponse* reply) override {
    return Answer(*context, reply,
                  [&](auto done) { inference_.Tokenize(*request, {}, std::move(done)); });
  }

  grpc::ServerUnaryReactor* Detokenize(grpc::CallbackServerContext* context,
                                       const v1::DetokenizeRequest* request,
                                       v1::DetokenizeResponse* reply) override {
    return Answer(*context, reply,
                  [&](auto done) { inference_.Detokenize(*request, {}, std::move(done)); });
  }

  grpc::ServerUnaryReactor* GetModel(grpc::CallbackServerContext* context,
                                     const v1::GetModelRequest* /*request*/,
                                     v1::GetModelResponse* reply) override {
    return Answer(*context, reply, [&](const auto& done) { done(inference_.GetModel()); });
  }

  grpc::ServerUnaryReactor* GetStatus(grpc::CallbackServerContext* context,
                                      const v1::GetStatusRequest* /*request*/,
                                      v1::GetStatusResponse* reply) override {
    return Answer(*context, reply, [&](const auto& done) { done(inference_.GetStatus()); });
  }

 private:
  // Gives `work` the callback that ends the call, if the caller has access.
  template <class Response, class Work>
  grpc::ServerUnaryReactor* Answer(grpc::CallbackServerContext& context, Response* reply,
                                   Work work) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    const Caller caller = Identify(inference_, context);
    const auto done = [reactor, reply, ticket = caller.ticket](absl::StatusOr<Response> result) {
      const grpc::Status status = ToGrpc(result.status());
      if (result.ok()) *reply = *std::move(result);
      reactor->Finish(status);
    };
    if (caller.access.ok()) {
      work(done);
    } else {
      done(caller.access);
    }
    return reactor;
  }

  Inference& inference_;
  std::vector<WriteStarter> starters_{std::clamp(std::thread::hardware_concurrency() / 2, 1U, 8U)};
  std::atomic<size_t> streams_ = 0;
};

}  // namespace

std::unique_ptr<grpc::Service> NewGrpcService(Inference& inference) {
  return std::make_unique<Service>(inference);
}

}  // namespace tandem
