#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <functional>
#include <memory>

#include "router/api/http/exchange.h"
#include "router/api/http/http_server.h"

namespace tandem {

// One client's socket, which carries requests one after another. It runs on the socket's strand,
// which other threads reach through its mailbox.
class HttpConnection : public Exchange {
 public:
  using OnClosed = std::function<void(HttpConnection*)>;

  // `api`, `limits` and `tls`, if any, must outlive it.
  static std::shared_ptr<HttpConnection> Create(boost::asio::ip::tcp::socket socket,
                                                const TlsIdentity* tls, HttpApi& api,
                                                const HttpLimits& limits, OnClosed on_closed);

  virtual void Start() = 0;
  // Instead of Start: answers the first request with 503, and allows the client little time.
  virtual void RefuseAsBusy() = 0;
  virtual void Close() = 0;
};

}  // namespace tandem
