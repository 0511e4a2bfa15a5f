#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/runtime/host_port.h"

namespace tandem {

// Owns a non-blocking TCP socket that sends without delay.
class Socket {
 public:
  // Port 0 picks a free one.
  static absl::StatusOr<Socket> Listen(const HostPort& at);

  Socket() = default;
  Socket(Socket&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Socket();

  // -1, which poll skips, if there is no socket.
  int fd() const { return fd_; }
  // The numeric address of this end.
  HostPort local() const;
  // A connection that is waiting, if there is one.
  std::optional<Socket> Accept() const;

 private:
  explicit Socket(int fd);

  int fd_ = -1;
};

}  // namespace tandem
