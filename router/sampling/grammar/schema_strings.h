#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/json_rules.h"

// Grammars for strings of `length` characters, under the pattern and format of flattened `schema`.
namespace tandem {

// A JSON string. The rules that the result uses are added to `rules`.
absl::StatusOr<JsonRules::Rule> StringRule(const Json& schema, Count length,
                                           const std::string& path, JsonRules& rules);

// An EBNF expression for a string that has no quotes or escapes, and ends at a `<`. Nothing if it
// may be any string.
absl::StatusOr<std::optional<std::string>> BareStringToEbnf(const Json& schema, Count length,
                                                            const std::string& path);

}  // namespace tandem
