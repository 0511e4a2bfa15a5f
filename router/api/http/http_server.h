#pragma once

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/tls.h"
#include "router/api/http/http_api.h"
#include "router/api/origin_policy.h"

namespace tandem {

struct HttpLimits {
  size_t header_bytes = size_t{32} << 10;
  size_t body_bytes = size_t{16} << 20;
  // How long a client may take to send a whole header, more of a body, or to read more of a reply.
  // Longer than the 60 s for which load balancers commonly keep a connection.
  std::chrono::milliseconds idle_time = std::chrono::seconds(75);
  // How often a reply under way may show that it is alive. A stream is then silent for at most
  // twice this time, which is less than the 60 s that proxies commonly wait.
  std::chrono::milliseconds tick_time = std::chrono::seconds(20);
  int connections = 16384;  // Further ones get 503.
  OriginPolicy origins;
};

// Serves an HttpApi over HTTP/1.1, on a few threads of its own.
class HttpServer {
 public:
  // Port 0 picks a free one. `api` and `tls`, if any, must outlive the server.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& host, int port,
                                                           HttpApi& api,
                                                           const HttpLimits& limits = {},
                                                           const TlsIdentity* tls = nullptr);
  // Closes every connection and cancels its generations. Their sinks may outlive the server.
  ~HttpServer();

  int port() const;

 private:
  class Listener;

  explicit HttpServer(std::unique_ptr<Listener> listener);

  std::unique_ptr<Listener> listener_;
};

}  // namespace tandem
