#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "proto/runtime/socket.h"

namespace tandem {

// Answers /startupz, /readyz, /livez and /metrics in plain HTTP. Kubernetes' probes carry neither
// a certificate nor a key, so they get a port of their own, which tells nothing of any request.
class AdminServer {
 public:
  // Called on the server's thread.
  struct Vitals {
    std::function<bool()> ready = [] { return true; };
    std::function<bool()> live = [] { return true; };
    std::function<std::string()> metrics = [] { return std::string(); };
  };

  // Prints where it listens. With a negative port it does nothing.
  static absl::StatusOr<std::unique_ptr<AdminServer>> Start(const std::string& host, int port);

  // While the result lives the program counts as started. Before and after, it is only live.
  [[nodiscard]] std::shared_ptr<void> Attach(Vitals vitals);

 private:
  void Serve(const std::stop_token& stop);
  std::string Answer(std::string_view request);

  Socket door_;
  std::mutex mutex_;
  std::optional<Vitals> vitals_;
  std::jthread thread_;
};

}  // namespace tandem
