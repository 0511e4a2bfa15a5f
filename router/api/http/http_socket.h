#pragma once

#include <boost/asio/compose.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <cerrno>
#include <optional>
#include <utility>

#include "router/api/http/byte_stream.h"

namespace tandem {

// A TCP socket as a stream of Asio's, in the clear or through TLS. Unlike Asio's own TLS stream it
// can be read without waiting, and cancelled at any time. It takes one buffer in each operation.
// NOLINTBEGIN(readability-identifier-naming): Asio gives the names.
class HttpSocket {
 public:
  using Tcp = boost::asio::ip::tcp::socket;
  using ErrorCode = boost::system::error_code;
  using executor_type = Tcp::executor_type;

  HttpSocket(Tcp socket, const TlsIdentity* tls)
      : socket_(std::move(socket)), stream_(socket_.native_handle(), tls) {}

  Tcp& tcp() { return socket_; }
  executor_type get_executor() { return socket_.get_executor(); }
  void EndSending() { stream_.EndSending(); }

  size_t read_some(boost::asio::mutable_buffer buffer, ErrorCode& error) {
    return Outcome(stream_.Receive({static_cast<std::byte*>(buffer.data()), buffer.size()}), error);
  }

  template <class Handler>
  auto async_read_some(boost::asio::mutable_buffer buffer, Handler&& handler) {
    return Start([this, buffer](ErrorCode& error) { return read_some(buffer, error); },
                 std::forward<Handler>(handler));
  }

  template <class Handler>
  auto async_write_some(boost::asio::const_buffer buffer, Handler&& handler) {
    const std::span bytes(static_cast<const std::byte*>(buffer.data()), buffer.size());
    return Start([this, bytes](ErrorCode& error) { return Outcome(stream_.Send(bytes), error); },
                 std::forward<Handler>(handler));
  }

 private:
  // Tries at once, and again whenever the socket is ready. It never completes within its start.
  template <class Attempt>
  struct Operation {
    template <class Self>
    void operator()(Self& self, ErrorCode error = {}) {
      if (result) return self.complete(result->first, result->second);
      if (!owner.socket_.is_open()) error = boost::asio::error::operation_aborted;
      const size_t bytes = error ? 0 : attempt(error);
      if (error == boost::asio::error::would_block) {
        const auto wanted = owner.stream_.awaits_input() ? Tcp::wait_read : Tcp::wait_write;
        return owner.socket_.async_wait(wanted, std::move(self));
      }
      result = {error, bytes};
      boost::asio::post(owner.get_executor(), std::move(self));
    }

    HttpSocket& owner;
    Attempt attempt;
    std::optional<std::pair<ErrorCode, size_t>> result;
  };

  template <class Attempt, class Handler>
  auto Start(Attempt attempt, Handler&& handler) {
    return boost::asio::async_compose<Handler, void(ErrorCode, size_t)>(
        Operation<Attempt>{*this, attempt}, handler, socket_);
  }

  static size_t Outcome(ssize_t moved, ErrorCode& error) {
    error = {moved < 0 ? errno : 0, boost::system::system_category()};
    if (moved == 0) error = boost::asio::error::eof;
    return moved > 0 ? moved : 0;
  }

  Tcp socket_;
  ByteStream stream_;
};
// NOLINTEND(readability-identifier-naming)

}  // namespace tandem
