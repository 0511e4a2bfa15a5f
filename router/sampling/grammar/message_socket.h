#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

// One end of a blocking Unix socket between two processes of this program, which trust each other.
// A send returns false, and a receive nothing, if the other end is gone.
class MessageSocket {
 public:
  using Message = std::vector<std::string>;

  static absl::StatusOr<std::pair<MessageSocket, MessageSocket>> MakePair();

  // Takes ownership of `fd`.
  explicit MessageSocket(int fd) : fd_(fd) {}
  MessageSocket(MessageSocket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  ~MessageSocket();

  int fd() const { return fd_; }

  bool Send(const Message& message) const;
  std::optional<Message> Receive() const;

  // Gives the other process a descriptor of its own for `socket`.
  bool SendSocket(const MessageSocket& socket) const;
  std::optional<MessageSocket> ReceiveSocket() const;

 private:
  int fd_;
};

}  // namespace tandem
