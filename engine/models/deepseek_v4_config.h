#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "engine/checkpoint/config.h"
#include "engine/layers/hyper_block.h"
#include "engine/layers/rotary.h"

namespace tandem {

// What a DeepSeek V4 config says, as released or as transformers saves it.
struct DeepseekV4Config {
  static absl::StatusOr<DeepseekV4Config> Read(const Config& config);

  int vocab_size;
  int context_length;
  bool tied_embeddings;
  std::vector<HyperBlockConfig> layers;  // At least one.
  Rotary window_rotary;                  // For the layers without compression.
  Rotary compressed_rotary;              // For everything in the others, their windows too.
};

}  // namespace tandem
