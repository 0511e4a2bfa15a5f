#include "proto/runtime/host_port.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/listen_on.h"

namespace tandem {

std::optional<HostPort> HostPort::Parse(std::string_view text) {
  const size_t colon = text.rfind(':');
  int port = 0;
  if (colon == std::string_view::npos || !absl::SimpleAtoi(text.substr(colon + 1), &port)) {
    return std::nullopt;
  }
  std::string_view host = text.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || port < 0 || port > 65535) return std::nullopt;
  return HostPort{std::string(host), port};
}

std::string HostPort::ToString() const {
  const bool ipv6 = host.find(':') != std::string::npos;
  return ipv6 ? absl::StrCat("[", host, "]:", port) : absl::StrCat(host, ":", port);
}

absl::StatusOr<std::vector<HostPort>> HostPort::Resolve() const {
  using Resolver = boost::asio::ip::tcp::resolver;
  boost::asio::io_context loop;
  boost::system::error_code error;
  const Resolver::results_type entries =
      Resolver(loop).resolve(host, absl::StrCat(port), Resolver::numeric_service, error);
  if (error) {
    return absl::UnavailableError(
        absl::StrCat("cannot find the host ", host, ": ", error.message()));
  }
  std::vector<HostPort> addresses;
  addresses.reserve(entries.size());
  for (const auto& entry : entries) {
    addresses.push_back({entry.endpoint().address().to_string(), port});
  }
  return addresses;
}

absl::Status HostPort::CheckFree(std::string_view port_flag) const {
  boost::asio::io_context loop;
  boost::asio::ip::tcp::acceptor acceptor(loop);
  return ListenOn(acceptor, host, port, port_flag);
}

}  // namespace tandem
