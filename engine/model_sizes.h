#pragma once

#include <cstddef>

#include "engine/cache/cache_groups.h"
#include "engine/parallel/stage.h"
#include "kernels/paged_cache.h"

namespace tandem {

// What a config says of a model as a whole.
struct ModelShape {
  bool operator==(const ModelShape&) const = default;

  int vocab_size = 0;
  int context_length = 0;
  int layers = 0;
  int width = 0;  // Of a layer's output.
};

// What one rank needs, beside the weights, to run its stage of a model and its drafter.
struct ModelSizes {
  bool operator==(const ModelSizes&) const = default;

  ModelShape shape;
  Stage stage;
  int scratch_columns = 0;   // The most that a pass takes at once.
  int incoming_columns = 0;  // Of a pass's Handoff.
  int outgoing_columns = 0;
  CacheGroups cache;
  // Pages are taken and shared in blocks of this many positions, a multiple of kPageTokens. A
  // block's pages lie side by side, so a layer may treat it as one page of their total size.
  int block_tokens = kPageTokens;
  size_t slot_bytes = 0;   // A sequence's fixed state, for all of the stage's layers.
  int record_columns = 0;  // What those layers together record of a held row.
  int draft_block = 0;
};

}  // namespace tandem
