#include "proto/runtime/listen_on.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace tandem {

absl::Status ListenOn(boost::asio::ip::tcp::acceptor& acceptor, const std::string& host, int port,
                      std::string_view port_flag) {
  using boost::asio::ip::tcp;
  if (port < 0 || port > 65535) {
    return absl::InvalidArgumentError(
        absl::StrCat(port_flag, " is ", port, "; it must be from 0 to 65535"));
  }
  boost::system::error_code error;
  const std::string_view without_brackets = absl::StripSuffix(absl::StripPrefix(host, "["), "]");
  tcp::resolver resolver(acceptor.get_executor());
  const auto found =
      resolver.resolve(without_brackets, std::to_string(port),
                       tcp::resolver::passive | tcp::resolver::numeric_service, error);
  if (error || found.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("cannot resolve --host ", host, ": ", error.message()));
  }
  // Of a name's addresses, the IPv4 one is what most clients try.
  const auto v4 = std::find_if(found.begin(), found.end(), [](const auto& entry) {
    return entry.endpoint().address().is_v4();
  });
  const tcp::endpoint endpoint = (v4 != found.end() ? v4 : found.begin())->endpoint();
  if (acceptor.open(endpoint.protocol(), error) ||
      acceptor.set_option(tcp::acceptor::reuse_address(true), error) ||
      acceptor.bind(endpoint, error) ||
      acceptor.listen(tcp::acceptor::max_listen_connections, error)) {
    const std::string advice = error == boost::asio::error::address_in_use
                                   ? absl::StrCat("; choose another port with ", port_flag)
                                   : absl::StrCat(" (see --host and ", port_flag, ")");
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", host, ":", port, ": ", error.message(), advice));
  }
  return absl::OkStatus();
}

}  // namespace tandem
