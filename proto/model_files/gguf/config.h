#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "proto/model_files/gguf/model.h"

namespace tandem {

// An architecture as GGUF and as transformers name it, and what llama.cpp's converter does to it.
struct GgufFamily {
  // Refuses any other architecture by name.
  static absl::StatusOr<GgufFamily> Of(const GgufModel& model);

  std::string_view name;
  std::string_view architecture;
  std::string_view model_type;
  // The two halves of each query and key head are interleaved, row by row.
  bool interleaved_heads = false;
  // Its norms are stored with 1 added, and there is one on each side of attention and of the MLP.
  bool gemma_norms = false;
};

// The model's config.json, with its end tokens and sampling defaults. A setting of the architecture
// that has no counterpart there is refused by name. It reads no tensor's values, so it is the same
// for a header alone, and leaves out rope_freqs.weight (see AddRopeDivisors).
absl::StatusOr<Json> ConfigOfGguf(const GgufModel& model);

}  // namespace tandem
