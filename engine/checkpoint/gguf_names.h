#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "engine/checkpoint/weight_source.h"
#include "proto/model_files/gguf/model.h"

namespace tandem {

inline constexpr std::string_view kRopeDivisorsTensor = "rope_freqs.weight";

// Where one of transformers' tensors lies in a GGUF file, and what the converter did to it.
struct GgufView {
  const GgufModel::PlacedTensor* tensor;
  Extents shape;             // A vector or a matrix.
  int64_t first_row = 0;     // An expert's, in a tensor that stacks them all.
  int interleaved_head = 0;  // If set, the two halves of each run of so many rows are interleaved.
  float added = 0;           // To each value.
};

// The views by transformers' names. They point into `model`. Refuses a tensor that it cannot name.
absl::StatusOr<std::map<std::string, GgufView>> NameGgufTensors(const GgufModel& model);

}  // namespace tandem
