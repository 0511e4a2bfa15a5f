#pragma once

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "proto/runtime/tls.h"
#include "tandem/v1/ranks.pb.h"

namespace tandem {

// A TCP connection to another rank, in the clear or through TLS.
//
// No call waits. Most start an operation, whose callback runs later on the thread that runs the
// socket's event loop. Only that thread may use the connection, which must be held by a shared_ptr.
// One read and one write may be in progress at a time.
//
// A closed connection is Unavailable, a failure of TLS is PermissionDenied, and bytes that are not
// a message are InvalidArgument.
class RankConnection : public std::enable_shared_from_this<RankConnection> {
 public:
  using Socket = boost::asio::ip::tcp::socket;
  using Done = absl::AnyInvocable<void(const absl::Status&)>;
  using OnMessage = absl::AnyInvocable<void(absl::StatusOr<v1::RankMessage>)>;

  explicit RankConnection(Socket socket);

  Socket& socket() { return socket_; }

  // Comes first, once the socket is connected. A null `tls` means no TLS.
  void Handshake(const TlsIdentity* tls, boost::asio::ssl::stream_base::handshake_type side,
                 Done done);

  // These move exactly the given bytes, which must stay valid until `done`.
  void Write(std::span<const std::byte> bytes, Done done);
  void Read(std::span<std::byte> bytes, Done done);

  // These move what the socket takes or gives right now, without the event loop, and return the
  // bytes that are left. A failure moves nothing, and shows in the next Write or Read. Asio's TLS
  // stream cannot be used so.
  bool has_tls() const { return tls_stream_.has_value(); }
  std::span<const std::byte> TryWrite(std::span<const std::byte> bytes);
  std::span<std::byte> TryRead(std::span<std::byte> bytes);

  // Unlike Write, this may be called while earlier messages are still being sent.
  void Send(const v1::RankMessage& message, Done done = nullptr);
  void Receive(size_t max_bytes, OnMessage on_message);

  // Tells the other side that nothing more will be sent.
  void HangUp();
  // Fails the operations in progress.
  void Close();
  // Whether the other side has hung up or gone, even if its last bytes have not been read. Any
  // thread may ask, unless another may Close.
  bool OtherSideHungUp();

 private:
  struct Completion;
  struct Outgoing {
    std::string bytes;
    Done done;
  };

  void WriteFirstOutgoing();
  void ReceiveBody(size_t max_bytes, OnMessage on_message);

  Socket socket_;
  std::optional<boost::asio::ssl::stream<Socket&>> tls_stream_;
  std::deque<Outgoing> outgoing_;  // The first is being written.
  // Of the message that is being received.
  std::array<unsigned char, 8> header_{};
  std::string body_;
};

}  // namespace tandem
