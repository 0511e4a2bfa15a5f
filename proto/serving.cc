#include "proto/serving.h"

#include <google/protobuf/generated_message_reflection.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>
#include <semaphore.h>

#include <chrono>
#include <csignal>
#include <iostream>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/strings/str_cat.h"
#include "grpc/health/v1/health.pb.h"

namespace tandem {
namespace {

sem_t stop_requested;

void RequestStop(int /*signal*/) { sem_post(&stop_requested); }

}  // namespace

void InitLogging() {
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfo);
}

int ExitCode(const absl::Status& status) {
  if (!status.ok()) std::cerr << "error: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}

std::string JoinHostPort(const std::string& host, int port) {
  const bool bare_ipv6 = host.find(':') != std::string::npos && !host.starts_with('[');
  return bare_ipv6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

void Listener::AnnounceAndServe() const {
  sem_init(&stop_requested, 0, 0);
  std::signal(SIGINT, RequestStop);
  std::signal(SIGTERM, RequestStop);
  std::signal(SIGPIPE, SIG_IGN);
  std::cout << "listening on " << address << '\n' << std::flush;
  while (sem_wait(&stop_requested) != 0) continue;  // Interrupted by a signal.
  server->Shutdown(std::chrono::system_clock::now());
}

absl::StatusOr<Listener> Listen(const std::string& host, int port, grpc::Service& service,
                                int max_request_bytes) {
  google::protobuf::LinkMessageReflection<grpc::health::v1::HealthCheckRequest>();
  grpc::EnableDefaultHealthCheckService(true);
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  grpc::ServerBuilder builder;
  int bound_port = 0;
  builder.AddListeningPort(JoinHostPort(host, port), grpc::InsecureServerCredentials(),
                           &bound_port);
  // By default a second server would silently share the port.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  // Routers ping their workers.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 100);
  builder.SetMaxReceiveMessageSize(max_request_bytes);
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
