#pragma once

#include <xgrammar/xgrammar.h>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/schema_grammar.h"

namespace tandem {

// The grammar of one of XGrammar's structural tags, with our own translation of the schemas and
// regular expressions in it. The schemas are added to `schemas`. Beside one may stand `tool`,
// `strict`, `parameters` and `gemma_notation`, as SchemaGrammar::Use has them.
absl::StatusOr<xgrammar::Grammar> StructuralTagGrammar(Json tag, SchemaGrammar& schemas);

}  // namespace tandem
