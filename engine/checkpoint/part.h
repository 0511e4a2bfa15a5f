#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_source.h"

namespace tandem {

// A tensor and the rows of it to load. Several are stacked so that one product serves them all.
struct Part {
  std::string name;
  Slice rows;
  Slice stack;  // If set, the tensor is [stack.whole, rows, columns], and `stack.first` is meant.
  int row_step = 1;         // From each of the rows to the next. 2 takes every other one.
  bool transposed = false;  // The tensor's last two extents are [columns, rows].
};

// The part's rows, each of `columns` values, however the tensor is arranged.
absl::StatusOr<StoredRows> OpenPart(WeightSource& source, const Part& part, int columns);

}  // namespace tandem
