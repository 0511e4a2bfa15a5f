#include "router/cluster/replica_link.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <utility>

#include "proto/serving.h"
#include "tandem/v1/worker.grpc.pb.h"

namespace tandem {
namespace {

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address,
                                           std::chrono::milliseconds timeout) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(kMaxSessionMessageBytes);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  // A frozen worker keeps its connection open, but answers no ping.
  const int half = timeout.count() / 2;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, half);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, half);
  arguments.SetInt("grpc.http2.ping_timeout_ms", half);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A proxy named in the environment is for downloads, not for workers.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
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

  void Cancel() { context_.TryCancel(); }

  // The link's mutex must be held.
  void Send(v1::Order order) {
    *pending_.add_orders() = std::move(order);
    WritePending();
  }

  void OnWriteDone(bool /*ok*/) override {
    const std::lock_guard lock(link_.mutex_);
    in_flight_.Clear();
    WritePending();
  }

  void OnReadDone(bool ok) override {
    if (ok) {
      link_.handlers_.on_response(response_);
      StartRead(&response_);
      return;
    }
    {
      const std::lock_guard lock(link_.mutex_);
      ended_ = true;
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
  void WritePending() {
    if (ended_ || in_flight_.orders_size() > 0 || pending_.orders_size() == 0) return;
    in_flight_.Swap(&pending_);
    StartWrite(&in_flight_);
  }

  ReplicaLink& link_;
  v1::WorkerService::Stub stub_;
  grpc::ClientContext context_;
  v1::SessionResponse response_;
  v1::SessionRequest in_flight_;
  v1::SessionRequest pending_;
  bool ended_ = false;
};

ReplicaLink::ReplicaLink(const std::string& address, std::chrono::seconds timeout,
                         Handlers handlers)
    : channel_(OpenChannel(address, timeout)), handlers_(std::move(handlers)) {}

ReplicaLink::~ReplicaLink() {
  std::unique_lock lock(mutex_);
  if (stream_ != nullptr) stream_->Cancel();
  stream_ended_.wait(lock, [&] { return stream_ == nullptr; });
}

void ReplicaLink::Connect() {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) return;
  stream_ = new Stream(*this);
  stream_->StartCall();
}

void ReplicaLink::Send(v1::Order order) {
  const std::lock_guard lock(mutex_);
  if (stream_ != nullptr) stream_->Send(std::move(order));
}

}  // namespace tandem
