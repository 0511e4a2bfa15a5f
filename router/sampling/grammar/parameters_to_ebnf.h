#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"

namespace tandem {

// An EBNF grammar for the objects of `schema`, written as a run of tagged parameters: a string as
// it is, and any other value as JSON. `syntax` has:
//   before_key, after_value   The text around each parameter.
//   before_value              The text between key and value, by JSON type. If it is the same for
//                             all, a string may not begin like a value that the schema restricts.
//   close                     What ends a value. It begins with "</" or "<|".
//   none                      What may stand in place of no parameters.
//   escaped_keys              Whether keys have &amp; and &quot;.
//   python_literals           Whether True, False and None are values too.
absl::StatusOr<std::string> ParametersToEbnf(const Json& schema, const Json& syntax);

}  // namespace tandem
