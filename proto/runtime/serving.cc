#include "proto/runtime/serving.h"

#include <google/protobuf/generated_message_reflection.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <semaphore.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <vector>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "grpc/health/v1/health.pb.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

constexpr int kPingMilliseconds = 10'000;

sem_t stop_requested;
std::atomic<int> stop_count = 0;

void RequestStop(int signal) {
  stop_count += signal == SIGINT ? 2 : 1;
  sem_post(&stop_requested);
}

std::shared_ptr<grpc::ServerCredentials> Credentials(const TlsIdentity* tls) {
  if (tls == nullptr) return grpc::InsecureServerCredentials();
  const bool is_mutual = !tls->pem().authority.empty();
  const auto provider = std::make_shared<grpc::experimental::InMemoryCertificateProvider>();
  tls->Subscribe([provider, is_mutual](const TlsFiles& pem) {
    const grpc::experimental::IdentityKeyOrSignerCertPair pair = {pem.key, pem.certificate};
    absl::Status status = provider->UpdateIdentityKeyCertPair(std::vector{pair});
    if (is_mutual) status.Update(provider->UpdateRoot(pem.authority));
    LOG_IF(ERROR, !status.ok()) << "gRPC cannot use the certificates: " << status.message();
  });
  // Only a null provider makes this fail.
  auto options = *grpc::experimental::TlsServerCredentialsOptions::Create(provider);
  if (is_mutual) {
    options.set_root_certificate_provider(provider);
    options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(options);
}

}  // namespace

void InitLogging(bool as_json) {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
  as_json ? LogAsJson() : ShortenLogsOnTerminal();
}

int ExitCode(const absl::Status& status) {
  if (status.ok()) return 0;
  PrintError(status.message());
  return 1;
}

std::string JoinHostPort(const std::string& host, int port) {
  const bool bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return bare_ipv6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

void CatchStopSignals() {
  sem_init(&stop_requested, 0, 0);
  std::signal(SIGINT, RequestStop);
  std::signal(SIGTERM, RequestStop);
  std::signal(SIGPIPE, SIG_IGN);
}

int AwaitStopSignal(std::chrono::milliseconds time) {
  const timespec end = absl::ToTimespec(absl::Now() + absl::FromChrono(time));
  sem_timedwait(&stop_requested, &end);
  return stop_count;
}

void Listener::AnnounceAndServe(const Drain& drain) const {
  using std::chrono::milliseconds;
  CatchStopSignals();
  Announce("listening on " + address);
  while (AwaitStopSignal(milliseconds(100)) == 0 && !drain.asked()) continue;
  const auto deadline = std::chrono::steady_clock::now() + drain.limit;
  drain.begin();
  while (!drain.finished() && AwaitStopSignal(milliseconds(5)) < 2) {
    if (std::chrono::steady_clock::now() < deadline) continue;
    LOG(WARNING) << "stopping with requests that still run (see --drain-seconds)";
    break;
  }
  server->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<Listener> Listen(const std::string& host, int port, grpc::Service& service,
                                const ListenOptions& options) {
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int bound_port = 0;
  builder.AddListeningPort(JoinHostPort(host, port), Credentials(options.tls), &bound_port);
  // By default a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Clients may send keepalive pings this often without being cut off.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 100);
  if (options.max_connections > 0) {
    builder.AddChannelArgument(GRPC_ARG_MAX_ALLOWED_INCOMING_CONNECTIONS, options.max_connections);
  }
  if (const int idle = options.idle_time / std::chrono::milliseconds(1); idle > 0) {
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, idle);
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, idle);
  }
  if (options.pings) {
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  }
  builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);  // Nothing serves what it counts.
  builder.SetMaxReceiveMessageSize(options.max_request_bytes);
  builder.RegisterService(&service);
  std::unique_ptr<grpc::Server> server = builder.BuildAndStart();
  if (server == nullptr || bound_port == 0) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", JoinHostPort(host, port),
        ": the port is in use or the address is not this machine's (see --port, --host)"));
  }
  return Listener{std::move(server), JoinHostPort(host, bound_port)};
}

}  // namespace tandem
