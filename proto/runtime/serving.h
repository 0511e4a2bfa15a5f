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

// How a server drains: after SIGTERM it calls `begin`, and waits at most `limit` for `finished`.
struct Drain {
  std::chrono::seconds limit{0};
  std::function<void()> begin = [] {};
  std::function<bool()> finished = [] { return true; };
  // Whether something other than a signal has asked the server to stop.
  std::function<bool()> asked = [] { return false; };
};

// From now on SIGTERM and SIGINT do not end the process, but add to a count: SIGTERM 1 and SIGINT
// 2. So 1 asks for a drain, and more for a stop at once.
void CatchStopSignals();
// Waits at most `time` for the next stop signal, and returns the count so far.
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
  const TlsIdentity* tls = nullptr;  // Null serves without TLS.
  bool pings = false;       // Sends keepalive pings, to drop peers that vanished without closing.
  int max_connections = 0;  // Further ones are closed at once. 0 means any number.
  // How long a connection without calls is kept. 0 means for ever.
  std::chrono::seconds idle_time{0};
};

// Serves `service` with gRPC's health and reflection services.
absl::StatusOr<Listener> Listen(const std::string& host, int port, grpc::Service& service,
                                const ListenOptions& options);

}  // namespace tandem
