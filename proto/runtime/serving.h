#pragma once

// What the router's and the worker's `main` share.

#include <grpcpp/server.h>

#include <chrono>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/tls.h"

namespace tandem {

// The largest message between a router and a worker.
inline constexpr int kMaxSessionMessageBytes = 1 << 30;

// Sends logs to stderr.
void InitLogging(bool as_json = false);

// Prints the error, if any, and returns the exit code.
int ExitCode(const absl::Status& status);

// HOST:PORT, with brackets around an IPv6 host.
std::string JoinHostPort(const std::string& host, int port);

// What a server does between SIGTERM and its end.
struct Drain {
  std::chrono::seconds limit{0};
  std::function<void()> begin = [] {};
  std::function<bool()> finished = [] { return true; };
  std::function<bool()> asked = [] { return false; };  // By anything but a signal.
};

// Counts SIGTERM as 1 and SIGINT as 2 from now on. Before this, they end the process at once.
void CatchStopSignals();
// Waits at most `time` for another, and returns the count.
int AwaitStopSignal(std::chrono::milliseconds time);

struct Listener {
  std::unique_ptr<grpc::Server> server;
  std::string address;  // With the port that was chosen, if 0 was asked for.

  // Prints the line that `tandem serve` and scripts wait for, and serves. SIGTERM drains; SIGINT or
  // a second SIGTERM does not wait for that. Then it cancels the calls that still run.
  void AnnounceAndServe(const Drain& drain = {}) const;
};

struct ListenOptions {
  int max_request_bytes = kMaxSessionMessageBytes;
  const TlsIdentity* tls = nullptr;   // Null means none.
  bool pings = false;                 // To drop peers that were cut off without a word.
  int max_connections = 0;            // Further ones are closed at once. 0 means any number.
  std::chrono::seconds idle_time{0};  // For a connection without calls. 0 means for ever.
};

// Serves `service` with gRPC's health and reflection services.
absl::StatusOr<Listener> Listen(const std::string& host, int port, grpc::Service& service,
                                const ListenOptions& options);

}  // namespace tandem
