#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/runtime/files.h"
#include "router/sampling/schema/step_budget.h"

namespace tandem {

// Checks JSON values against every keyword of a SchemaDocument, in bounded time and memory.
// Thread-safe, and cheap to copy.
class SchemaValidator {
 public:
  // `document` comes from SchemaDocument::Serialize.
  static absl::StatusOr<SchemaValidator> Load(std::string_view document);

  // The first keyword that `value` breaks and its place there, such as `uniqueItems at "/tags"`.
  // The answer means nothing if this exhausts the budget.
  std::optional<std::string> FindFault(const Json& value, StepBudget& budget) const;

  // Those of the list `values` that may be valid under `schema`, which is made of the document's
  // parts. A value that is too costly to check is kept.
  Json Filter(const Json& values, const Json& schema) const;

  // Whether one of the document's patterns is found in `text`.
  bool Matches(const std::string& pattern, std::string_view text) const;

  // About how much memory this holds.
  size_t bytes() const;

 private:
  struct Document;
  class Run;

  std::shared_ptr<const Document> document_;
};

}  // namespace tandem
