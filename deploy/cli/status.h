#pragma once

#include <string>

#include "absl/status/status.h"
#include "deploy/cli/client.h"

namespace tandem {

// `tandem status`: prints a router's totals and its replicas. Fails if it takes no requests.
absl::Status PrintStatus(const std::string& server, const ClientOptions& options, bool json);

}  // namespace tandem
