#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

struct Endpoint {
  std::string host;
  int port = 0;

  // From HOST:PORT, with brackets around an IPv6 host.
  static std::optional<Endpoint> Parse(std::string_view text);
  std::string ToString() const;
  // The numeric addresses of its host.
  absl::StatusOr<std::vector<Endpoint>> Resolve() const;
};

// Owns a non-blocking TCP socket that sends without delay.
class Socket {
 public:
  // Port 0 picks a free one.
  static absl::StatusOr<Socket> Listen(const Endpoint& at);
  static absl::StatusOr<Socket> Dial(const Endpoint& to, std::chrono::milliseconds timeout);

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
  Endpoint local() const;
  // A connection that is waiting, if there is one.
  std::optional<Socket> Accept() const;

 private:
  explicit Socket(int fd);

  int fd_ = -1;
};

}  // namespace tandem
