#include "deploy/cli/client.h"

#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <unordered_map>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpc/health/v1/health.pb.h"
#include "proto/runtime/files.h"
#include "tandem/v1/inference.grpc.pb.h"

namespace tandem {
namespace {

constexpr absl::Duration kConnectTimeout = absl::Seconds(5);
constexpr absl::Duration kHealthTimeout = absl::Seconds(1);
constexpr absl::Duration kQuestionTimeout = absl::Seconds(10);

std::chrono::system_clock::time_point After(absl::Duration timeout) {
  return absl::ToChronoTime(absl::Now() + timeout);
}

bool IsLoopback(const std::string& address) {
  return address.starts_with("127.") || address.starts_with("localhost:") ||
         address.starts_with("[::1]:");
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> Credentials(
    const ClientOptions& options) {
  if (!options.tls && options.tls_authority.empty()) return grpc::InsecureChannelCredentials();
  if (options.own_child) {
    grpc::experimental::TlsChannelCredentialsOptions trusting;
    trusting.set_verify_server_certs(false);
    trusting.set_check_call_host(false);
    trusting.set_certificate_verifier(
        std::make_shared<grpc::experimental::NoOpCertificateVerifier>());
    return grpc::experimental::TlsCredentials(trusting);
  }
  grpc::SslCredentialsOptions ssl;
  if (!options.tls_authority.empty()) {
    ASSIGN_OR_RETURN(ssl.pem_root_certs, ReadTextFile(options.tls_authority),
                     _.SetPrepend() << "--tls-ca: ");
  }
  return grpc::SslCredentials(ssl);
}

// One call, with one operation in flight at any time. Its address is that operation's tag.
struct Stream {
  enum class Awaits { kStart, kResponse, kStatus };

  Client::StreamHandlers handlers;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientAsyncReader<v1::GenerateResponse>> reader;
  Awaits awaits = Awaits::kStart;
  v1::GenerateResponse response;
  // A call of Post has these instead, and awaits only its status.
  std::unique_ptr<grpc::ClientAsyncResponseReader<v1::PostResponse>> poster;
  v1::PostResponse posted;
  grpc::Status status;
};

}  // namespace

// A proxy whose router has died resets the gRPC stream, which gRPC reports under several codes.
bool IsLostConnection(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::StrContains(status.message(), "RST_STREAM");
}

struct Client::State {
  absl::Status Convert(const grpc::Status& status) const {
    const auto code = static_cast<absl::StatusCode>(status.error_code());
    if (status.ok()) return absl::OkStatus();
    return {code, absl::StrCat(status.error_message(), status.error_message().empty() ? "" : " ",
                               "(", absl::StatusCodeToString(code), " from ", address, ")")};
  }

  void AddApiKey(grpc::ClientContext& context) const {
    if (!api_key.empty()) context.AddMetadata("authorization", "Bearer " + api_key);
  }

  template <class Request, class Response>
  absl::StatusOr<Response> Ask(grpc::Status (v1::InferenceService::Stub::*method)(
      grpc::ClientContext*, const Request&, Response*)) const {
    grpc::ClientContext context;
    AddApiKey(context);
    context.set_deadline(After(kQuestionTimeout));
    Response response;
    RETURN_IF_ERROR(Convert(std::invoke(method, *stub, &context, Request(), &response)));
    return response;
  }

  std::string address;
  std::string api_key;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::InferenceService::Stub> stub;
  grpc::CompletionQueue queue;
  std::unordered_map<void*, std::unique_ptr<Stream>> streams;
};

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const std::string& address,
                                                        const ClientOptions& options) {
  if (address.find(':') == std::string::npos || address.starts_with("http://") ||
      address.starts_with("https://")) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--server is \"", address, "\"; it must be HOST:PORT, such as 127.0.0.1:50051"));
  }
  if (!std::ranges::all_of(options.api_key, absl::ascii_isprint)) {
    return absl::InvalidArgumentError("--api-key must be printable ASCII");
  }
  ASSIGN_OR_RETURN(const auto credentials, Credentials(options));
  grpc::ChannelArguments arguments;
  // The channel then does not inherit an earlier channel's wait between attempts.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetMaxReceiveMessageSize(-1);
  if (IsLoopback(address)) arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  auto state = std::make_unique<State>();
  state->address = address;
  state->api_key = options.api_key;
  state->channel = grpc::CreateCustomChannel(address, credentials, arguments);
  state->stub = v1::InferenceService::NewStub(state->channel);
  const auto deadline = After(kConnectTimeout);
  for (;;) {
    const grpc_connectivity_state now = state->channel->GetState(/*try_to_connect=*/true);
    if (now == GRPC_CHANNEL_READY) return std::unique_ptr<Client>(new Client(std::move(state)));
    if (now == GRPC_CHANNEL_TRANSIENT_FAILURE ||
        !state->channel->WaitForStateChange(now, deadline)) {
      return absl::UnavailableError(absl::StrCat(
          "no gRPC server answers at ", address,
          "; start one with `tandem serve MODEL`, or name another with --server (for TLS, see "
          "--tls-ca)"));
    }
  }
}

Client::Client(std::unique_ptr<State> state) : state_(std::move(state)) {}

Client::~Client() {
  for (auto& [tag, stream] : state_->streams) {
    stream->handlers = {[](const v1::GenerateResponse&) {}, [](const absl::Status&) {}};
  }
  CancelAll();
  while (open_streams() > 0) Poll(absl::Seconds(1));
  state_->queue.Shutdown();
}

bool Client::IsServing() {
  using grpc::health::v1::HealthCheckRequest;
  using grpc::health::v1::HealthCheckResponse;
  grpc::TemplatedGenericStub<HealthCheckRequest, HealthCheckResponse> stub(state_->channel);
  grpc::CompletionQueue queue;
  grpc::ClientContext context;
  context.set_deadline(After(kHealthTimeout));
  const auto call = stub.PrepareUnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &queue);
  HealthCheckResponse response;
  grpc::Status status;
  call->StartCall();
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  return status.ok() && response.status() == HealthCheckResponse::SERVING;
}

absl::StatusOr<v1::GetModelResponse> Client::GetModel() {
  return state_->Ask(&v1::InferenceService::Stub::GetModel);
}

absl::StatusOr<v1::GetStatusResponse> Client::GetStatus() {
  return state_->Ask(&v1::InferenceService::Stub::GetStatus);
}

void Client::Start(const v1::GenerateRequest& request, StreamHandlers handlers) {
  auto stream = std::make_unique<Stream>();
  void* tag = stream.get();
  stream->handlers = std::move(handlers);
  state_->AddApiKey(stream->context);
  stream->reader =
      state_->stub->AsyncStreamGenerate(&stream->context, request, &state_->queue, tag);
  state_->streams[tag] = std::move(stream);
}

void Client::Post(const v1::PostRequest& request, const std::string& request_id,
                  std::function<void(absl::StatusOr<v1::PostResponse>)> on_end) {
  auto owned = std::make_unique<Stream>();
  Stream& stream = *owned;
  state_->streams[&stream] = std::move(owned);
  stream.awaits = Stream::Awaits::kStatus;
  stream.handlers.on_end = [&stream, on_end = std::move(on_end)](const absl::Status& status) {
    status.ok() ? on_end(std::move(stream.posted)) : on_end(status);
  };
  state_->AddApiKey(stream.context);
  stream.context.AddMetadata("x-request-id", request_id);
  stream.poster = state_->stub->AsyncPost(&stream.context, request, &state_->queue);
  stream.poster->Finish(&stream.posted, &stream.status, &stream);
}

void Client::Poll(absl::Duration timeout) {
  void* tag = nullptr;
  bool ok = false;
  if (state_->queue.AsyncNext(&tag, &ok, After(timeout)) != grpc::CompletionQueue::GOT_EVENT)
    return;
  Stream& stream = *static_cast<Stream*>(tag);
  if (stream.awaits == Stream::Awaits::kStatus) {
    const auto ended = state_->streams.extract(tag);
    stream.handlers.on_end(state_->Convert(stream.status));
  } else if (ok) {
    if (stream.awaits == Stream::Awaits::kResponse) stream.handlers.on_response(stream.response);
    stream.awaits = Stream::Awaits::kResponse;
    stream.reader->Read(&stream.response, tag);
  } else {
    stream.awaits = Stream::Awaits::kStatus;
    stream.reader->Finish(&stream.status, tag);
  }
}

void Client::CancelAll() {
  for (auto& [tag, stream] : state_->streams) stream->context.TryCancel();
}

int Client::open_streams() const { return static_cast<int>(state_->streams.size()); }

}  // namespace tandem
