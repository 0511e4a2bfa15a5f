#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "router/sampling/schema/schema_validator.h"
#include "router/sampling/schema/step_budget.h"

namespace tandem {

// The strict schemas of one grammar, against which an output is checked when it ends. Thread-safe.
class OutputSchemas {
 public:
  // Serialized SchemaDocuments, by the name of their tool. The answer's has the empty name.
  using Documents = std::map<std::string, std::string>;

  static absl::StatusOr<OutputSchemas> Load(const Documents& documents);

  bool empty() const { return validators_.empty(); }
  size_t bytes() const;

  // Checks the arguments of a call of `tool` or, if that is empty, the answer. What has no strict
  // schema passes. An error is InvalidArgument, and names the field, the keyword and the place.
  absl::Status Check(const std::string& tool, std::string_view text, StepBudget& budget) const;

 private:
  std::map<std::string, SchemaValidator> validators_;
};

}  // namespace tandem
