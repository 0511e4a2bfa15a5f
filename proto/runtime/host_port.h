#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace tandem {

struct HostPort {
  std::string host;  // A name or a numeric address, without brackets.
  int port = 0;

  // Reads HOST:PORT, with brackets around an IPv6 host.
  static std::optional<HostPort> Parse(std::string_view text);
  std::string ToString() const;
  // Looks up the numeric addresses of the host, which may wait for DNS.
  absl::StatusOr<std::vector<HostPort>> Resolve() const;
  // Fails if a server could not listen here now. Errors name --host and `port_flag`.
  absl::Status CheckFree(std::string_view port_flag) const;
};

}  // namespace tandem
