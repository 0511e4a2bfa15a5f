#pragma once

#include <functional>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/sampling/row.h"

namespace tandem {

// Rows of logits that a backend has been asked to process. Calling it waits for them, but not for
// what was queued after them, and gives the results. It is called at most once.
using PendingRows = std::function<absl::StatusOr<std::vector<ProcessedRow>>()>;

// The token that a backend takes for a row's winner. It is the winner of Draw whenever that has
// one.
inline TokenId BestCandidate(const ProcessedRow& row) {
  return row.candidates.empty() ? 0 : row.candidates[0].token;
}

}  // namespace tandem
