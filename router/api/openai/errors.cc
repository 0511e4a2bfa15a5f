#include "router/api/openai/errors.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "router/api/dialect/field_errors.h"
#include "router/api/dialect/json_field.h"

namespace tandem {
namespace {

Json ErrorCode(const absl::Status& error) {
  if (absl::IsNotFound(error)) return "model_not_found";
  if (absl::IsUnauthenticated(error)) return "invalid_api_key";
  if (absl::IsUnimplemented(error)) return "unsupported_parameter";
  if (IsContextOverflow(error)) return "context_length_exceeded";
  return nullptr;
}

}  // namespace

HttpReply OpenAiError(int status, const absl::Status& error) {
  const std::optional<std::string> field = FieldOf(error);
  Json body;
  Json& details = body["error"];
  details["message"] = MessageForClient(error);
  details["type"] = status < 500 ? "invalid_request_error" : "server_error";
  details["param"] = field ? Json(*field) : Json();
  details["code"] = ErrorCode(error);
  return {.status = status, .body = ToText(body)};
}

}  // namespace tandem
