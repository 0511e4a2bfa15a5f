#pragma once

#include <poll.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "proto/runtime/socket.h"
#include "proto/runtime/tls.h"

namespace tandem {

enum class FrameKind : uint32_t {
  kHello,      // Asks for a place in a group.
  kWelcome,    // The group is complete.
  kFailure,    // Why the sender refuses or gives up.
  kStop,       // The first rank ends the group in good order.
  kHeartbeat,  // The sender's process runs.
  kExchange,   // One rank's part of an exchange.
  kWork,       // Calls to the engine.
  kDrain,      // Asks the first rank to drain the group.
};

struct Frame {
  FrameKind kind;
  std::string payload;
};

// Frames over a socket. No call waits: poll for `events()`, then Receive.
class Link {
 public:
  Link() = default;
  explicit Link(Socket socket, const TlsIdentity* tls = nullptr,
                ByteStream::Side side = ByteStream::Side::kClient)
      : socket_(std::move(socket)), stream_(socket_.fd(), tls, side) {}

  ByteStream& stream() { return stream_; }
  const Socket& socket() const { return socket_; }
  bool open() const { return socket_.fd() >= 0; }
  // Whether part of a frame has yet to be sent.
  bool backlogged() const { return !out_.empty(); }
  pollfd events() const {
    return {.fd = socket_.fd(),
            .events = static_cast<short>(POLLIN | (backlogged() && !shaking_hands_ ? POLLOUT : 0))};
  }

  // Keeps what the socket does not take at once. A broken connection shows in Receive.
  void Send(FrameKind kind, std::string_view payload = {});
  // Sends more of the backlog, and returns the next frame if all of it has come. It reads nothing
  // beyond that frame. Fails at the end of the stream and on anything but a frame within the limit.
  absl::StatusOr<std::optional<Frame>> Receive(size_t max_payload_bytes);
  // Waits, unlike the rest, until nothing is backlogged.
  absl::Status FinishSending(std::chrono::milliseconds timeout);

 private:
  void Flush();
  // Returns whether `in_` has reached that size.
  absl::StatusOr<bool> Fill(size_t bytes);

  Socket socket_;
  ByteStream stream_;
  bool shaking_hands_ = false;  // The backlog waits for input, not for room.
  std::string in_;
  std::string out_;
};

}  // namespace tandem
