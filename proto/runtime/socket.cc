#include "proto/runtime/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace tandem {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<Addresses> LookUp(const HostPort& endpoint) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error =
      getaddrinfo(endpoint.host.c_str(), absl::StrCat(endpoint.port).c_str(), &hints, &first);
  if (error == 0) return Addresses(first, freeaddrinfo);
  return absl::UnavailableError(
      absl::StrCat("cannot find the host ", endpoint.host, ": ", gai_strerror(error)));
}

HostPort Numeric(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  HostPort endpoint;
  if (getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                  NI_NUMERICHOST | NI_NUMERICSERV) == 0 &&
      absl::SimpleAtoi(port.data(), &endpoint.port)) {
    endpoint.host = host.data();
  }
  return endpoint;
}

void Enable(int fd, int level, int option) {
  const int on = 1;
  setsockopt(fd, level, option, &on, sizeof(on));
}

}  // namespace

Socket::Socket(int fd) : fd_(fd) {
  if (fd >= 0) Enable(fd, IPPROTO_TCP, TCP_NODELAY);
}

Socket::~Socket() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<Socket> Socket::Listen(const HostPort& at) {
  ASSIGN_OR_RETURN(const Addresses addresses, LookUp(at));
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Socket socket(::socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
    Enable(socket.fd_, SOL_SOCKET, SO_REUSEADDR);
    if (bind(socket.fd_, address->ai_addr, address->ai_addrlen) == 0 &&
        listen(socket.fd_, SOMAXCONN) == 0) {
      return socket;
    }
    error = errno;
  }
  return absl::UnavailableError(
      absl::StrCat("cannot listen on ", at.ToString(), ": ", std::strerror(error)));
}

HostPort Socket::local() const {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return getsockname(fd_, address, &size) == 0 ? Numeric(address, size) : HostPort();
}

std::optional<Socket> Socket::Accept() const {
  const int fd = accept4(fd_, nullptr, nullptr, kSocketFlags);
  return fd < 0 ? std::nullopt : std::optional(Socket(fd));
}

}  // namespace tandem
