#pragma once

#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "deploy/cli/server_link.h"
#include "proto/runtime/files.h"

namespace tandem {

struct OpenAiRequest {
  std::string id;  // For the server's log.
  std::string path;
  Json body;
  // Its fingerprint was served a moment ago, so a refusal of that is an outage and not an answer.
  bool expects_its_class = true;
};

// Requests 0 to count - 1.
struct RequestList {
  size_t count = 0;
  std::function<OpenAiRequest(size_t index)> make;  // It may be called again for a new try.
  // Called once for each, with HTTP's status. An error stops all.
  std::function<absl::Status(size_t index, int status_code, Json body)> on_reply;
  std::function<void()> on_tick;  // If set, it is called many times a second.
};

// The server's fingerprints, once it has a ready replica.
absl::StatusOr<std::vector<std::string>> AwaitFingerprints(ServerLink& link);

// Keeps `concurrency` requests in flight, or with 0 enough to fill the server. One that fails for
// no fault of its own, through overload or a lost router or replica, is sent again. It gives up
// when only that has happened for a minute.
absl::Status SendAll(ServerLink& link, const RequestList& requests, int concurrency);

}  // namespace tandem
