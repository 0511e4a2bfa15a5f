#pragma once

#include <cstddef>

#include "absl/status/statusor.h"

namespace tandem {

inline constexpr size_t kMinBudgetMib = 16;

// Makes malloc give freed memory back, so that the process stays near what its budget counts. Call
// it before any thread starts.
void TuneAllocator();

// The bytes that a router's requests may take: `given_mib` if that is not 0, or else most of what
// the process's limits leave. Call it once the model is loaded, and before the router's threads
// start.
absl::StatusOr<size_t> ChooseMemoryBudget(size_t given_mib);

}  // namespace tandem
