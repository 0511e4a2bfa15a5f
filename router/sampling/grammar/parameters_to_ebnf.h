#pragma once

#include "absl/status/statusor.h"
#include "router/sampling/grammar/schema_to_ebnf.h"

namespace tandem {

// Adds a rule for the objects of `merger`'s document, written as a run of tagged parameters: a
// string as it is, and any other value as JSON, whose rules `translator` writes. `syntax` has:
//   before_key, after_value   The text around each parameter.
//   before_value              The text between key and value, by JSON type. If it is the same for
//                             all, a string may not begin like a value that the schema restricts.
//   close                     What ends a value. It begins with "</" or "<|".
//   none                      What may stand in place of no parameters.
//   escaped_keys              Whether keys have &amp; and &quot;.
//   python_literals           Whether True, False and None are values too.
absl::StatusOr<int> ParametersToEbnf(const Json& syntax, SchemaMerger& merger,
                                     SchemaTranslator& translator, JsonRules& rules);

}  // namespace tandem
