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

absl::StatusOr<Addresses> LookUp(const Endpoint& endpoint) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int error =
      getaddrinfo(endpoint.host.c_str(), absl::StrCat(endpoint.port).c_str(), &hints, &first);
  if (error == 0) return Addresses(first, freeaddrinfo);
  return absl::UnavailableError(
      absl::StrCat("cannot find the host ", endpoint.host, ": ", gai_strerror(error)));
}

Endpoint Numeric(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  Endpoint endpoint;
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

// Returns errno, or 0.
int Connect(int fd, const addrinfo& to, std::chrono::milliseconds timeout) {
  if (connect(fd, to.ai_addr, to.ai_addrlen) == 0) return 0;
  if (errno != EINPROGRESS) return errno;
  pollfd writable = {.fd = fd, .events = POLLOUT};
  if (TEMP_FAILURE_RETRY(poll(&writable, 1, timeout.count())) != 1) return ETIMEDOUT;
  int error = 0;
  socklen_t size = sizeof(error);
  return getsockopt(fd, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

}  // namespace

std::optional<Endpoint> Endpoint::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  int port = 0;
  if (colon == std::string_view::npos || !absl::SimpleAtoi(text.substr(colon + 1), &port)) {
    return std::nullopt;
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || port < 0 || port > 65535) return std::nullopt;
  return Endpoint{std::string(host), port};
}

std::string Endpoint::ToString() const {
  const bool ipv6 = host.find(':') != std::string::npos;
  return absl::StrCat(ipv6 ? "[" : "", host, ipv6 ? "]:" : ":", port);
}

absl::StatusOr<std::vector<Endpoint>> Endpoint::Resolve() const {
  ASSIGN_OR_RETURN(const Addresses addresses, LookUp(*this));
  std::vector<Endpoint> endpoints;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    endpoints.push_back(Numeric(address->ai_addr, address->ai_addrlen));
  }
  return endpoints;
}

Socket::Socket(int fd) : fd_(fd) {
  if (fd >= 0) Enable(fd, IPPROTO_TCP, TCP_NODELAY);
}

Socket::~Socket() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<Socket> Socket::Listen(const Endpoint& at) {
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

absl::StatusOr<Socket> Socket::Dial(const Endpoint& to, std::chrono::milliseconds timeout) {
  ASSIGN_OR_RETURN(const Addresses addresses, LookUp(to));
  int error = 0;
  for (const addrinfo* address = addresses.get(); address != nullptr; address = address->ai_next) {
    Socket socket(::socket(address->ai_family, SOCK_STREAM | kSocketFlags, 0));
    error = socket.fd_ < 0 ? errno : Connect(socket.fd_, *address, timeout);
    if (error == 0) return socket;
  }
  return absl::UnavailableError(
      absl::StrCat("cannot reach ", to.ToString(), ": ", std::strerror(error)));
}

Endpoint Socket::local() const {
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  return getsockname(fd_, address, &size) == 0 ? Numeric(address, size) : Endpoint();
}

std::optional<Socket> Socket::Accept() const {
  const int fd = accept4(fd_, nullptr, nullptr, kSocketFlags);
  return fd < 0 ? std::nullopt : std::optional(Socket(fd));
}

}  // namespace tandem
