#include "router/api/openai/errors.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "router/api/http/status_code.h"
#include "router/api/openai/json_field.h"

namespace tandem {
namespace {

constexpr std::string_view kParamPayload = "tandem/http-param";

Json ErrorCode(const absl::Status& error) {
  if (absl::IsNotFound(error)) return "model_not_found";
  if (absl::IsUnauthenticated(error)) return "invalid_api_key";
  if (absl::IsUnimplemented(error)) return "unsupported_parameter";
  if (absl::StrContains(error.message(), "; the context is ")) return "context_length_exceeded";
  return nullptr;
}

HttpReply MakeReply(int status, std::string_view message, Json param, Json code) {
  Json body;
  Json& error = body["error"];
  error["message"] = message;
  error["type"] = status < 500 ? "invalid_request_error" : "server_error";
  error["param"] = std::move(param);
  error["code"] = std::move(code);
  return {.status = status, .body = ToText(body)};
}

// The dotted name, such as "mirostat.tau", with which `text` begins; perhaps empty.
std::string_view LeadingName(std::string_view text) {
  const auto end = std::find_if_not(text.begin(), text.end(), [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '.';
  });
  return absl::StripSuffix(text.substr(0, end - text.begin()), ".");
}

// A field's name without that of the message which holds it.
std::string_view WithoutGroup(std::string_view name) {
  for (const std::string_view group : {"sampling.", "stopping.", "constraint.", "chat."}) {
    if (absl::ConsumePrefix(&name, group)) break;
  }
  return name;
}

}  // namespace

absl::Status FieldError(std::string_view field, std::string_view problem) {
  absl::Status error = absl::InvalidArgumentError(absl::StrCat(field, " ", problem));
  error.SetPayload(kParamPayload, absl::Cord(field));
  return error;
}

absl::Status RenameFields(const absl::Status& error, const FieldNames& names) {
  std::string message;
  std::string_view param;
  for (std::string_view rest = error.message(); !rest.empty();) {
    const std::string_view word = rest.substr(0, std::max<size_t>(LeadingName(rest).size(), 1));
    // Past the start, a plain word such as "text" or "grammar" is prose.
    const bool may_be_field = message.empty() || word.find_first_of("_.") != word.npos;
    const auto name = may_be_field ? names.find(WithoutGroup(word)) : names.end();
    if (name != names.end() && param.empty()) param = name->second;
    message += name != names.end() ? name->second : word;
    rest.remove_prefix(word.size());
  }
  absl::Status renamed(error.code(), message);
  if (!param.empty()) renamed.SetPayload(kParamPayload, absl::Cord(param));
  return renamed;
}

HttpReply ErrorReply(const absl::Status& error) {
  const std::optional<absl::Cord> param = error.GetPayload(kParamPayload);
  return MakeReply(HttpStatusOf(error), error.message(), param ? Json(std::string(*param)) : Json(),
                   ErrorCode(error));
}

HttpReply ErrorReply(int status, std::string_view message) {
  return MakeReply(status, message, nullptr, nullptr);
}

}  // namespace tandem
