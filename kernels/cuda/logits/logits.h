#pragma once

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/context.h"
#include "kernels/pending_rows.h"
#include "proto/sampling/row.h"

namespace tandem::cuda {

// Backend::ProcessLogits. Only the candidates cross the bus, in one copy.
absl::StatusOr<std::vector<ProcessedRow>> ProcessLogits(Context& context,
                                                        std::span<const Tensor> rows,
                                                        std::span<const RowJob> jobs);
// Backend::StartLogits
PendingRows StartLogits(Context& context, std::span<const Tensor> rows,
                        std::span<const RowJob> jobs, TokenId* winners);

}  // namespace tandem::cuda
