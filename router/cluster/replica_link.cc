#include "router/cluster/replica_link.h"

#include <grpc/event_engine/event_engine.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <atomic>
#include <utility>

#include "proto/runtime/serving.h"
#include "tandem/v1/worker.grpc.pb.h"

namespace tandem {
namespace {

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, const LinkOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxSessionMessageBytes);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 3000);  // The time that one attempt gets.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A proxy named in the environment is for downloads, not for workers.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  if (options.tls == nullptr) {
    return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
  }
  const TlsFiles& pem = options.tls->pem();
  arguments.SetSslTargetNameOverride(kClusterName);
  return grpc::CreateCustomChannel(
      address, grpc::SslCredentials({pem.authority, pem.key, pem.certificate}), arguments);
}

}  // namespace

class ReplicaLink::Stream
    : public grpc::ClientBidiReactor<v1::SessionRequest, v1::SessionResponse> {
 public:
  explicit Stream(ReplicaLink& link) : link_(link), stub_(link.channel_) {
    context_.set_wait_for_ready(true);
    stub_.async()->Session(&context_, this);
    AddHold();  // Writes start outside of reactions.
    StartRead(&response_);
  }

  void Cancel() {
    cancelled_ = true;
    context_.TryCancel();
  }

  // The link's mutex must be held. The caller may hold others, so gRPC's threads serialise the
  // orders whose size a request chooses.
  void Send(v1::Order order) {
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
      const std::lock_guard lock(link_.mutex_);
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
      const std::lock_guard lock(link_.mutex_);
      ended_ = true;
      if (unlocked_writes_ > 0) return;
    }
    RemoveHold();
  }

  void OnDone(const grpc::Status& status) override {
    const std::unique_ptr<Stream> self(this);
    link_.handlers_.on_lost(
        absl::UnavailableError(status.ok() ? "it closed the stream" : status.error_message()));
    const std::lock_guard lock(link_.mutex_);
    link_.stream_ = nullptr;
    link_.stream_ended_.notify_all();
  }

 private:
  // Returns whether the caller must now write `in_flight_`. The link's mutex must be held.
  bool TakePending() {
    if (ended_ || writing_ || pending_.orders_size() == 0) return false;
    writing_ = true;
    in_flight_.Swap(&pending_);
    return true;
  }

  // If the stream ends meanwhile, the last of these lets go of it.
  void WriteUnlocked() {
    StartWrite(&in_flight_);
    {
      const std::lock_guard lock(link_.mutex_);
      if (--unlocked_writes_ > 0 || !ended_) return;
    }
    RemoveHold();
  }

  ReplicaLink& link_;
  v1::WorkerService::Stub stub_;
  grpc::ClientContext context_;
  v1::SessionResponse response_;
  v1::SessionRequest in_flight_;
  v1::SessionRequest pending_;
  bool writing_ = false;
  int unlocked_writes_ = 0;  // Calls of WriteUnlocked that are due or running.
  bool ended_ = false;
  std::atomic<bool> cancelled_ = false;
};

ReplicaLink::ReplicaLink(std::string address, LinkOptions options, Handlers handlers)
    : address_(std::move(address)), options_(std::move(options)), handlers_(std::move(handlers)) {}

ReplicaLink::~ReplicaLink() {
  std::unique_lock lock(mutex_);
  if (stream_ != nullptr) stream_->Cancel();
  stream_ended_.wait(lock, [&] { return stream_ == nullptr; });
}

void ReplicaLink::Connect() {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) return;
  if (channel_ == nullptr) channel_ = OpenChannel(address_, options_);
  stream_ = new Stream(*this);
  stream_->StartCall();
}

void ReplicaLink::Reset() {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) stream_->Cancel();
  channel_ = nullptr;
}

void ReplicaLink::Send(v1::Order order) {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) stream_->Send(std::move(order));
}

}  // namespace tandem
