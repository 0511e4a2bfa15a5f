#pragma once

// What the router's and the worker's `main` share.

#include <grpcpp/server.h>

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace tandem {

// The largest message between a router and a worker.
inline constexpr int kMaxSessionMessageBytes = 1 << 30;

// Sends logs to stderr.
void InitLogging();

// Prints the error, if any, and returns the exit code.
int ExitCode(const absl::Status& status);

// HOST:PORT, with brackets around an IPv6 host.
std::string JoinHostPort(const std::string& host, int port);

struct Listener {
  std::unique_ptr<grpc::Server> server;
  std::string address;  // With the port that was chosen, if 0 was asked for.

  // Prints the line that `tandem serve` and scripts wait for, and serves until SIGINT or SIGTERM.
  // Then it cancels the calls that still run. Before this, those signals end the process at once.
  void AnnounceAndServe() const;
};

// Serves `service` with gRPC's health and reflection services.
absl::StatusOr<Listener> Listen(const std::string& host, int port, grpc::Service& service,
                                int max_request_bytes);

}  // namespace tandem
