#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "engine/engine_info.h"
#include "engine/model_sizes.h"

namespace tandem {

struct EngineLimits {
  int context_length = 0;  // 0 is the model's own.
  int cache_tokens = 0;    // 0 is sixteen contexts or half the free memory, whichever is less.
  int max_batch_tokens = 512;
  bool fill_memory = false;  // Makes a cache_tokens of 0 mean all the free memory, as on a GPU.
  // Running at once. 0 is any number, but for a model with fixed state 64 or what a quarter of the
  // free memory holds, whichever is less; with fill_memory, 256 or half.
  int max_sequences = 0;
  int memory_sharers = 1;  // The ranks that draw on this one's free memory, itself included.
};

// A pipeline stage, and the memory that its weights leave on the fullest of its ranks.
struct StageRoom {
  const ModelSizes* sizes;
  size_t free_bytes;
};

// How a rank divides the memory that the weights leave.
struct MemoryPlan {
  // Slots of fixed state for each sequence that may run: its own, its last saved boundary, and one
  // boundary in the prefix cache.
  static constexpr int kSlotsPerSequence = 3;
  static constexpr size_t kSlotAlignment = 4096;

  // One for each stage. All ranks use the same pages and slots for the same rows, so the plans have
  // one `info`, which the stage with the least room decides.
  static absl::StatusOr<std::vector<MemoryPlan>> Make(std::span<const StageRoom> stages,
                                                      const EngineLimits& limits);

  int slots() const { return kSlotsPerSequence * info.max_sequences; }

  EngineInfo info;  // All but the architecture.
  size_t pass_bytes =
      0;           // Scratch, logits, the Handoff, the journal, and the state of rows of padding.
  int blocks = 0;  // Of pages, for all cache groups.
  size_t cache_bytes = 0;  // All pages.
  size_t slot_stride = 0;  // Bytes of each slot.
};

}  // namespace tandem
