#include "router/cluster/grpc_link.h"

#include <grpc/event_engine/event_engine.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
#include <condition_variable>
#include <utility>

#include "proto/runtime/mutex.h"
#include "proto/runtime/serving.h"
#include "tandem/v1/worker.grpc.pb.h"

namespace tandem {
namespace {

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const TlsIdentity* tls) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxSessionMessageBytes);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 3000);  // The time that one attempt gets.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A proxy named in the environment is for downloads, not for workers.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (tls == nullptr) {
    return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
  }
  const TlsFiles& pem = tls->pem();
  arguments.SetSslTargetNameOverride(kClusterName);
  return grpc::CreateCustomChannel(
      address, grpc::SslCredentials({pem.authority, pem.key, pem.certificate}), arguments);
}

class GrpcLink final : public ReplicaLink {
 public:
  GrpcLink(std::string address, std::shared_ptr<const TlsIdentity> tls, Handlers handlers)
      : address_(std::move(address)), tls_(std::move(tls)), handlers_(std::move(handlers)) {}
  ~GrpcLink() override;

  void Connect() override;
  void Reset() override;
  void Send(v1::Order order) override;

 private:
  class Session;

  const std::string address_;
  const std::shared_ptr<const TlsIdentity> tls_;
  const Handlers handlers_;
  Mutex mutex_;
  std::condition_variable session_ended_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(mutex_);
  Session* session_ ABSL_GUARDED_BY(mutex_) = nullptr;  // It deletes itself.
};

// gRPC allows one write at a time, so orders that come during a write travel together in the next.
class GrpcLink::Session : public grpc::ClientBidiReactor<v1::SessionRequest, v1::SessionResponse> {
 public:
  Session(GrpcLink& link, const std::shared_ptr<grpc::Channel>& channel)
      : link_(link), stub_(channel) {
    context_.set_wait_for_ready(true);
    stub_.async()->Session(&context_, this);
    AddHold();  // Writes start outside of gRPC's callbacks, so it must not end the call by itself.
    StartRead(&response_);
  }

  void Cancel() {
    cancelled_ = true;
    context_.TryCancel();
  }

  // The link's mutex must be held. An order that opens a sequence is as large as its prompt, and
  // the caller may hold other locks, so such an order is serialized on one of gRPC's threads.
  void Send(v1::Order order) {
    link_.mutex_.AssumeHeld();
    const bool may_be_large = order.has_open();
    *pending_.add_orders() = std::move(order);
    if (!TakePending()) return;
    if (!may_be_large) return StartWrite(&in_flight_);
    ++unlocked_writes_;
    grpc_event_engine::experimental::GetDefaultEventEngine()->Run([this] { WriteUnlocked(); });
  }

  void OnWriteDone(bool /*ok*/) override {
    in_flight_.Clear();
    {
      const MutexLock lock(link_.mutex_);
      writing_ = false;
      if (!TakePending()) return;
      ++unlocked_writes_;
    }
    WriteUnlocked();
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      if (!cancelled_) link_.handlers_.on_response(response_);
      StartRead(&response_);
      return;
    }
    {
      const MutexLock lock(link_.mutex_);
      ended_ = true;
      if (unlocked_writes_ > 0) return;
    }
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override {
    const std::unique_ptr<Session> self(this);
    link_.handlers_.on_lost(
        absl::UnavailableError(status.ok() ? "it closed the stream" : status.error_message()));
    const MutexLock lock(link_.mutex_);
    link_.session_ = nullptr;
    link_.session_ended_.notify_all();
  }

 private:
  // Returns whether the caller must now write `in_flight_`.
  bool TakePending() ABSL_EXCLUSIVE_LOCKS_REQUIRED(link_.mutex_) {
    if (ended_ || writing_ || pending_.orders_size() == 0) return false;
    writing_ = true;
    in_flight_.Swap(&pending_);
    return true;
  }

  // If the session has ended meanwhile, the last call of this removes the hold.
  void WriteUnlocked() {
    StartWrite(&in_flight_);
    {
      const MutexLock lock(link_.mutex_);
      --unlocked_writes_;
      if (unlocked_writes_ > 0 || !ended_) return;
    }
    RemoveHold();
  }

  GrpcLink& link_;
  v1::WorkerService::Stub stub_;
  grpc::ClientContext context_;
  v1::SessionResponse response_;
  v1::SessionRequest in_flight_;  // It belongs to the write while `writing_` is set.
  v1::SessionRequest pending_ ABSL_GUARDED_BY(link_.mutex_);
  bool writing_ ABSL_GUARDED_BY(link_.mutex_) = false;
  // Calls of WriteUnlocked that are due or running.
  int unlocked_writes_ ABSL_GUARDED_BY(link_.mutex_) = 0;
  bool ended_ ABSL_GUARDED_BY(link_.mutex_) = false;
  std::atomic<bool> cancelled_ = false;
};

GrpcLink::~GrpcLink() {
  const MutexLock lock(mutex_);
  if (session_ != nullptr) session_->Cancel();
  while (session_ != nullptr) mutex_.Wait(session_ended_);
}

void GrpcLink::Connect() {
  const MutexLock lock(mutex_);
  if (session_ != nullptr) return;
  if (channel_ == nullptr) channel_ = OpenChannel(address_, tls_.get());
  session_ = new Session(*this, channel_);
  session_->StartCall();
}

void GrpcLink::Reset() {
  const MutexLock lock(mutex_);
  if (session_ != nullptr) session_->Cancel();
  channel_ = nullptr;
}

void GrpcLink::Send(v1::Order order) {
  const MutexLock lock(mutex_);
  if (session_ != nullptr) session_->Send(std::move(order));
}

}  // namespace

LinkFactory GrpcLinks(std::shared_ptr<const TlsIdentity> tls) {
  return [tls = std::move(tls)](const std::string& address, ReplicaLink::Handlers handlers) {
    return std::make_unique<GrpcLink>(address, tls, std::move(handlers));
  };
}

}  // namespace tandem
