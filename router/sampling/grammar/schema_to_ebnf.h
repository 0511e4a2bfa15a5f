#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/support/files.h"

namespace tandem {

// An EBNF grammar all of whose matches are JSON texts valid under `schema`. What cannot be enforced
// in full, or satisfied, is refused by keyword and place. XGrammar's own translation is not used,
// since it drops such keywords silently and lets raw control characters into bounded strings.
absl::StatusOr<std::string> SchemaToEbnf(const Json& schema);

}  // namespace tandem
