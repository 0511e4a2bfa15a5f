#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/json_rules.h"

// EBNF expressions for the numbers under the bounds and multipleOf of flattened `schema`. Where the
// two cannot be combined, an expression follows one of them. The rules that it uses are added to
// `rules`.
namespace tandem {

absl::StatusOr<std::string> IntegerExpression(const Json& schema, const std::string& path,
                                              JsonRules& rules);
absl::StatusOr<std::string> NumberExpression(const Json& schema, const std::string& path,
                                             JsonRules& rules);

}  // namespace tandem
