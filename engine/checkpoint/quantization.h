#pragma once

#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/checkpoint/weight_source.h"

namespace tandem {

// What config.json says of quantised matrices. In a checkpoint, each tensor's own type decides.
struct Quantization {
  // Refuses a scheme that is not implemented.
  static absl::StatusOr<Quantization> Read(const Config& config);

  // The shape of `window` in `type`, if that can hold it.
  absl::StatusOr<MatrixShape> ShapeOf(const TensorWindow& window, DType type) const;

  bool float8 = false;
  int block_rows = 0;  // One FP8 scale covers block_rows x block_columns.
  int block_columns = 0;
  bool float4_experts = false;
  std::set<std::string> plain_modules;
};

}  // namespace tandem
