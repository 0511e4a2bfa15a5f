#pragma once

#include <boost/asio/ip/tcp.hpp>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace tandem {

// Makes `acceptor` listen on `host`, which is the value of --host, and on `port`, which errors call
// `port_flag`. Port 0 picks a free one.
absl::Status ListenOn(boost::asio::ip::tcp::acceptor& acceptor, const std::string& host, int port,
                      std::string_view port_flag);

}  // namespace tandem
