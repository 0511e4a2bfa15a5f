#pragma once

#include <memory>
#include <string_view>

#include "router/api/http/exchange.h"
#include "router/request/inference.h"

namespace tandem {

// What an HttpServer serves: the paths, and the form of their bodies and errors. Thread-safe.
class HttpApi {
 public:
  virtual ~HttpApi() = default;

  // Who is calling, from the Authorization and X-Request-Id fields, either of which may be empty.
  // It is asked before the body is read, so that the body of a caller without access is not kept.
  virtual Caller Identify(std::string_view authorization, std::string_view request_id) const = 0;

  // Answers one request through `exchange`: at once, or later for as long as the result is kept.
  // The result must be destroyed before `exchange`, and not while a task of its mailbox runs.
  virtual std::shared_ptr<PendingReply> Handle(HttpRequest request, Exchange& exchange) = 0;

  // The reply to a request that the server itself refuses, such as one that is too large. `path`
  // is empty if the request got no further than that.
  virtual HttpReply Refusal(std::string_view path, int status, std::string_view message) const = 0;
};

}  // namespace tandem
