#include "router/api/http/http_server.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <thread>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "proto/runtime/listen_on.h"
#include "router/api/http/http_connection.h"

namespace tandem {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

// More than one, so that writing a large reply does not hold up the replies of others.
constexpr int kThreads = 4;
constexpr auto kAcceptRetryTime = std::chrono::milliseconds(100);

}  // namespace

// Accepts and owns the connections. Runs on a strand of its own.
class HttpServer::Listener {
 public:
  Listener(HttpApi& api, const HttpLimits& limits, const TlsIdentity* tls)
      : api_(api), limits_(limits), tls_(tls) {}

  ~Listener() {
    asio::post(acceptor_.get_executor(), [this] {
      error_code ignored;
      std::ignore = acceptor_.close(ignored);
      retry_timer_.cancel();
      for (const auto& [key, connection] : connections_) {
        connection->mailbox()->Post([connection] { connection->Close(); });
      }
    });
    for (std::thread& thread : threads_) thread.join();
  }

  absl::Status Listen(const std::string& host, int port) {
    RETURN_IF_ERROR(ListenOn(acceptor_, host, port, "--http-port"));
    port_ = acceptor_.local_endpoint().port();
    Accept();
    for (int i = 0; i < kThreads; ++i) threads_.emplace_back([this] { context_.run(); });
    return absl::OkStatus();
  }

  int port() const { return port_; }

 private:
  void Accept() {
    const asio::any_io_executor strand = asio::make_strand(context_);
    acceptor_.async_accept(strand, [this](error_code error, tcp::socket socket) {
      if (!acceptor_.is_open()) return;
      if (error) return RetryAccept(error);
      const bool admitted = admitted_ < limits_.connections;
      admitted_ += admitted;
      auto connection = HttpConnection::Create(
          std::move(socket), tls_, api_, limits_, [this, admitted](HttpConnection* closed) {
            asio::post(acceptor_.get_executor(), [this, admitted, closed] {
              admitted_ -= admitted;
              connections_.erase(closed);
            });
          });
      connections_.emplace(connection.get(), connection);
      connection->mailbox()->Post([connection, admitted] {
        if (admitted) {
          connection->Start();
        } else {
          connection->RefuseAsBusy();
        }
      });
      Accept();
    });
  }

  // Out of file descriptors, accepting again at once would spin.
  void RetryAccept(error_code error) {
    LOG_EVERY_N_SEC(WARNING, 10) << "cannot accept an HTTP connection: " << error.message();
    retry_timer_.expires_after(kAcceptRetryTime);
    retry_timer_.async_wait([this](error_code /*error*/) {
      if (acceptor_.is_open()) Accept();
    });
  }

  HttpApi& api_;
  const HttpLimits limits_;
  const TlsIdentity* const tls_;
  asio::io_context context_{kThreads};
  tcp::acceptor acceptor_{asio::make_strand(context_)};
  asio::steady_timer retry_timer_{acceptor_.get_executor()};
  int port_ = 0;
  int admitted_ = 0;  // How many of the connections are within the limit, and so are served.
  std::unordered_map<HttpConnection*, std::shared_ptr<HttpConnection>> connections_;
  std::vector<std::thread> threads_;
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& host, int port,
                                                              HttpApi& api,
                                                              const HttpLimits& limits,
                                                              const TlsIdentity* tls) {
  auto listener = std::make_unique<Listener>(api, limits, tls);
  RETURN_IF_ERROR(listener->Listen(host, port));
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(listener)));
}

HttpServer::HttpServer(std::unique_ptr<Listener> listener) : listener_(std::move(listener)) {}

HttpServer::~HttpServer() = default;

int HttpServer::port() const { return listener_->port(); }

}  // namespace tandem
