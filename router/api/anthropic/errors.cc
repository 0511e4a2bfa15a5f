#include "router/api/anthropic/errors.h"

#include <nlohmann/json.hpp>

#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"

namespace tandem {
namespace {

const char* AnthropicErrorType(int status) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return "request_too_large";
    case 429:
      return "rate_limit_error";
    case 503:
      return "overloaded_error";
    case 504:
      return "timeout_error";
    default:
      return status < 500 ? "invalid_request_error" : "api_error";
  }
}

}  // namespace

Json AnthropicErrorBody(int status, const absl::Status& error) {
  Json body = {{"type", "error"}};
  body["error"] = {{"type", AnthropicErrorType(status)}, {"message", MessageForClient(error)}};
  return body;
}

HttpReply AnthropicError(int status, const absl::Status& error) {
  return {.status = status, .body = ToText(AnthropicErrorBody(status, error))};
}

}  // namespace tandem
