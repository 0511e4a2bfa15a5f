#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/grammar/json_rules.h"
#include "router/sampling/schema/output_schemas.h"

namespace tandem {

// The schemas of one request: their rules, and what the output is checked against when it ends.
class SchemaGrammar {
 public:
  struct Use {
    std::string tool;  // Whose arguments the schema describes. Empty for the answer.
    // A schema that is not strict is followed where a grammar can, and never refused or checked.
    bool strict = true;
    const Json* parameters = nullptr;  // The syntax of ParametersToEbnf. Null for JSON.
    bool gemma_notation = false;       // In place of JSON.
  };

  // Returns the name of the rule for `schema`.
  absl::StatusOr<std::string> Add(const Json& schema, const Use& use);

  std::string Ebnf(const std::string& root) const { return rules_.Ebnf(root); }
  const OutputSchemas::Documents& strict_schemas() const { return strict_schemas_; }

 private:
  absl::StatusOr<int> Translate(const Json& schema, const Use& use);

  JsonRules rules_;
  OutputSchemas::Documents strict_schemas_;
};

}  // namespace tandem
