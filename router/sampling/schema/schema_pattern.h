#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include "absl/status/statusor.h"
#include "router/sampling/schema/step_budget.h"

struct pcre2_real_code_8;

namespace tandem {

// A regular expression as JSON Schema has them, in ECMAScript's dialect. Thread-safe.
class SchemaPattern {
 public:
  static absl::StatusOr<SchemaPattern> Compile(std::string_view source);

  // `text` must be valid UTF-8. The answer means nothing if this exhausts the budget.
  bool IsFoundIn(std::string_view text, StepBudget& budget) const;

  size_t bytes() const;

 private:
  SchemaPattern() = default;

  std::shared_ptr<pcre2_real_code_8> code_;
  // The most characters that one item of the pattern can read before it fails.
  int64_t longest_failure_ = 0;
  int64_t weight_ = 1;  // The steps that each item counts as.
};

}  // namespace tandem
