#include "router/sampling/schema/output_schemas.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/runtime/files.h"

namespace tandem {
namespace {

constexpr size_t kMaxValidatorBytes = 64 << 20;

}  // namespace

absl::StatusOr<OutputSchemas> OutputSchemas::Load(const Documents& documents) {
  OutputSchemas schemas;
  size_t bytes = 0;
  for (const auto& [tool, document] : documents) {
    ASSIGN_OR_RETURN(SchemaValidator validator, SchemaValidator::Load(document));
    bytes += validator.bytes();
    if (bytes > kMaxValidatorBytes) {
      return absl::InvalidArgumentError(absl::StrCat("checking outputs would take more than ",
                                                     kMaxValidatorBytes >> 20,
                                                     " MiB of memory; simplify the schema"));
    }
    schemas.validators_.emplace(tool, std::move(validator));
  }
  return schemas;
}

size_t OutputSchemas::bytes() const {
  size_t bytes = 0;
  for (const auto& [tool, validator] : validators_) bytes += validator.bytes();
  return bytes;
}

absl::Status OutputSchemas::Check(const std::string& tool, std::string_view text,
                                  StepBudget& budget) const {
  const auto validator = validators_.find(tool);
  if (validator == validators_.end()) return absl::OkStatus();
  const std::string subject = tool.empty() ? "json_schema: the model's output"
                                           : absl::StrCat("tools: the model's call of ", tool);
  ASSIGN_OR_RETURN(const Json value, ParseJson(text, subject));
  const std::optional<std::string> fault = validator->second.FindFault(value, budget);
  if (budget.exhausted()) {
    return absl::InvalidArgumentError(
        absl::StrCat(subject,
                     " is too costly to check against the schema; simplify its patterns and its "
                     "nested anyOf or oneOf, and let no $ref lead back to itself"));
  }
  if (!fault) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      subject, " breaks ", *fault,
      ". That can be checked only when the output ends; state the rule in the prompt, or ask "
      "again with another seed"));
}

}  // namespace tandem
