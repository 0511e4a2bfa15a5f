#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace tandem {

struct GetRequest {
  std::string url;
  std::string token;           // Sent as a bearer token, but never to another host, port or scheme.
  int64_t offset = 0;          // The first byte wanted. A server may still send the whole body.
  std::optional<int64_t> end;  // One past the last byte wanted, unless that is the body's last.
};

struct HttpResponse {
  int status = 0;
  std::string error_code;                     // The hub's X-Error-Code header.
  std::string next_page;                      // From the Link header; empty on the last page.
  std::optional<absl::Duration> retry_after;  // How long the server asks us to wait.

  bool ok() const { return status == 200 || status == 206; }
};

// Takes the bytes at `offset` of a successful response's resource. An error ends the transfer.
using BodySink = std::function<absl::Status(int64_t offset, std::string_view bytes)>;

// Makes GET requests over kept connections, following redirects.
class HttpClient {
 public:
  HttpClient();

  // A transfer that fails, breaks off or stalls is Unavailable. An HTTP error is a response.
  absl::StatusOr<HttpResponse> Get(const GetRequest& request, const BodySink& sink);

 private:
  std::unique_ptr<void, void (*)(void*)> curl_;
};

// Percent-encodes one segment of a URL's path.
std::string EscapeSegment(std::string_view segment);

}  // namespace tandem
