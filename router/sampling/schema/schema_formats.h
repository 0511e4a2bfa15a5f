#pragma once

#include <string_view>

#include "router/sampling/schema/step_budget.h"

namespace tandem {

// Whether a string's `format` is checked: those of the specification, and pydantic's for UUIDs.
// Any other is an annotation.
bool IsKnownFormat(std::string_view format);

// `format` must be known. The answer means nothing if this exhausts the budget.
bool HasFormat(std::string_view text, std::string_view format, StepBudget& budget);

}  // namespace tandem
