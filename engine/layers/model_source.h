#pragma once

#include "engine/cache/state_layout.h"
#include "engine/checkpoint/config.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/parallel/communicator.h"

namespace tandem {

// What a model is loaded from, and onto.
struct ModelSource {
  const Config& config;
  WeightLoader& loader;
  Backend& backend;
  const Communicator& ranks;
  StateLayout& layout;
  bool fp8_cache = false;  // For keys and values, or latents. An indexer's keys are not rounded so.
  int served_context = 0;  // From --context; 0 is the model's own.
};

}  // namespace tandem
