#pragma once

#include <optional>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

// An EBNF grammar all of whose matches are JSON texts valid under `schema`. What cannot be enforced
// in full, or satisfied, is refused by keyword and place. XGrammar's own translation is not used,
// since it drops such keywords silently and lets raw control characters into bounded strings.
absl::StatusOr<std::string> SchemaToEbnf(const Json& schema);

// Gives the name of a rule for the JSON texts of a subschema. `path` is its place, for errors.
using JsonRule =
    absl::FunctionRef<absl::StatusOr<std::string>(const Json& schema, const std::string& path)>;

// A grammar that embeds JSON values under subschemas of `root`. `write` gives its own rules, the
// root among them, with no newline at the end.
absl::StatusOr<std::string> EbnfAroundJson(
    const Json& root, absl::FunctionRef<absl::StatusOr<std::string>(JsonRule)> write);

// An EBNF expression for a string that has no quotes or escapes, and ends at a `<`. Nothing if the
// flattened `schema` has no pattern, format or length.
absl::StatusOr<std::optional<std::string>> BareStringToEbnf(const Json& schema,
                                                            const std::string& path);

}  // namespace tandem
