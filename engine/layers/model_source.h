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
};

}  // namespace tandem
