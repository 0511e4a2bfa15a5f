#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/mutex.h"

namespace tandem {

// Answers /startupz, /readyz, /livez and /metrics in plain HTTP, on a thread of its own.
// Kubernetes' probes carry neither a certificate nor an API key, so they get a separate port, which
// reveals nothing about any request.
class AdminServer {
 public:
  // What the server asks the program. These are called on the server's thread.
  struct Probes {
    std::function<bool()> ready = [] { return true; };
    std::function<bool()> live = [] { return true; };
    std::function<std::string()> metrics = [] { return std::string(); };
  };

  // Prints where it listens. Port 0 picks a free one, and with a negative port it serves nothing.
  static absl::StatusOr<std::unique_ptr<AdminServer>> Start(const std::string& host, int port);
  ~AdminServer();

  // While the result lives, the program counts as started and `probes` give the answers. Before and
  // after, it is live, but neither started nor ready.
  [[nodiscard]] std::shared_ptr<void> Attach(Probes probes);

  // The port that it listens on, or -1.
  int port() const { return port_; }

 private:
  class Listener;

  AdminServer();

  Mutex mutex_;
  std::optional<Probes> probes_ ABSL_GUARDED_BY(mutex_);
  int port_ = -1;
  std::unique_ptr<Listener> listener_;  // Last, since its thread uses the members above.
};

}  // namespace tandem
