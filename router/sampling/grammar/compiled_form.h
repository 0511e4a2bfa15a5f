#pragma once

#include <xgrammar/xgrammar.h>

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "router/sampling/schema/output_schemas.h"

// What a compile hands from its process to the router. Both are the same program, so numbers travel
// as their bytes. XGrammar's own serialization repeats the automaton of the whole grammar for each
// rule, and writes masks as decimal text, which together take far longer than compiling does.
namespace tandem {

struct CompiledForm {
  xgrammar::CompiledGrammar grammar{xgrammar::NullObj()};
  size_t grammar_bytes = 0;  // The memory that it holds.
  OutputSchemas::Documents strict_schemas;
};

std::string WriteCompiledForm(const xgrammar::CompiledGrammar& grammar,
                              const OutputSchemas::Documents& strict_schemas);

absl::StatusOr<CompiledForm> ReadCompiledForm(std::string_view bytes,
                                              const xgrammar::TokenizerInfo& vocabulary);

}  // namespace tandem
