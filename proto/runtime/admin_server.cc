#include "proto/runtime/admin_server.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <chrono>
#include <deque>
#include <string_view>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/status/status_macros.h"
#include "proto/runtime/host_port.h"
#include "proto/runtime/listen_on.h"
#include "proto/runtime/logging.h"

namespace tandem {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using AdminReply = http::response<http::string_body>;

constexpr uint32_t kMaxHeaderBytes = 1 << 14;
// A further connection closes the oldest, so clients that send nothing cannot keep a probe out.
constexpr size_t kMaxConnections = 64;
constexpr auto kAcceptRetryTime = std::chrono::milliseconds(100);

// Carries one request and its reply. The handler of the operation in progress owns it.
struct AdminConnection {
  explicit AdminConnection(tcp::socket accepted) : socket(std::move(accepted)) {
    parser.header_limit(kMaxHeaderBytes);
  }

  tcp::socket socket;
  boost::beast::flat_buffer input;
  http::request_parser<http::empty_body> parser;
  AdminReply reply;
};

AdminReply TextReply(http::status status, std::string text) {
  AdminReply reply(status, /*version=*/11, std::move(text));
  reply.set(http::field::content_type, "text/plain; version=0.0.4");
  reply.keep_alive(false);
  reply.prepare_payload();
  return reply;
}

AdminReply ProbeReply(bool passes) {
  return passes ? TextReply(http::status::ok, "ok\n")
                : TextReply(http::status::service_unavailable, "no\n");
}

}  // namespace

// Accepts and answers connections, all on one thread.
class AdminServer::Listener {
 public:
  explicit Listener(AdminServer& server) : server_(server) {}
  ~Listener() { context_.stop(); }

  absl::StatusOr<tcp::endpoint> Listen(const std::string& host, int port) {
    RETURN_IF_ERROR(ListenOn(acceptor_, host, port, "--admin-port"));
    tcp::endpoint address = acceptor_.local_endpoint();
    Accept();
    thread_ = std::jthread([this] { context_.run(); });
    return address;
  }

 private:
  void Accept() {
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      if (error) return RetryAccept();
      const auto connection = std::make_shared<AdminConnection>(std::move(socket));
      MakeRoom();
      connections_.push_back(connection);
      Serve(connection);
      Accept();
    });
  }

  // Out of file descriptors, accepting again at once would spin.
  void RetryAccept() {
    retry_timer_.expires_after(kAcceptRetryTime);
    retry_timer_.async_wait([this](error_code /*error*/) { Accept(); });
  }

  void MakeRoom() {
    std::erase_if(connections_, [](const auto& connection) { return connection.expired(); });
    if (connections_.size() < kMaxConnections) return;
    error_code ignored;
    std::ignore = connections_.front().lock()->socket.close(ignored);
    connections_.pop_front();
  }

  void Serve(const std::shared_ptr<AdminConnection>& connection) {
    const auto answer = [this, connection](error_code error, size_t /*bytes*/) {
      if (error) return;
      connection->reply = Answer(connection->parser.get());
      http::async_write(connection->socket, connection->reply,
                        [connection](error_code /*error*/, size_t /*bytes*/) {});
    };
    http::async_read_header(connection->socket, connection->input, connection->parser, answer);
  }

  AdminReply Answer(const http::request_header<>& request) {
    if (request.method() != http::verb::get) {
      return TextReply(http::status::method_not_allowed, "use GET\n");
    }
    const std::string_view target = request.target();
    const std::string_view path = target.substr(0, target.find('?'));
    const MutexLock lock(server_.mutex_);
    const bool started = server_.probes_.has_value();
    if (path == "/startupz") return ProbeReply(started);
    if (path == "/readyz") return ProbeReply(started && server_.probes_->ready());
    if (path == "/livez") return ProbeReply(!started || server_.probes_->live());
    if (path == "/metrics") {
      return TextReply(http::status::ok, started ? server_.probes_->metrics() : "");
    }
    return TextReply(http::status::not_found,
                     "the paths are /startupz, /readyz, /livez and /metrics\n");
  }

  AdminServer& server_;
  asio::io_context context_{1};
  tcp::acceptor acceptor_{context_};
  asio::steady_timer retry_timer_{context_};
  std::deque<std::weak_ptr<AdminConnection>> connections_;  // Oldest first.
  std::jthread thread_;
};

AdminServer::AdminServer() = default;

AdminServer::~AdminServer() = default;

absl::StatusOr<std::unique_ptr<AdminServer>> AdminServer::Start(const std::string& host, int port) {
  std::unique_ptr<AdminServer> server(new AdminServer);
  if (port < 0) return server;
  server->listener_ = std::make_unique<Listener>(*server);
  ASSIGN_OR_RETURN(const tcp::endpoint address, server->listener_->Listen(host, port));
  server->port_ = address.port();
  Announce("admin on " + HostPort{address.address().to_string(), address.port()}.ToString());
  return server;
}

std::shared_ptr<void> AdminServer::Attach(Probes probes) {
  const auto detach = [](AdminServer* server) {
    const MutexLock lock(server->mutex_);
    server->probes_.reset();
  };
  std::shared_ptr<void> attachment(this, detach);
  const MutexLock lock(mutex_);
  probes_ = std::move(probes);
  return attachment;
}

}  // namespace tandem
