#pragma once

#include <functional>

#include "engine/cache/state_layout.h"
#include "engine/checkpoint/config.h"
#include "engine/checkpoint/weight_loader.h"
#include "engine/parallel/communicator.h"

namespace tandem {

// What a model is loaded from, and onto. Every rank goes through loading all of it, and so learns
// what each pipeline stage needs, but `loader` reads only the weights of the rank's own.
struct ModelSource {
  static constexpr int kEmbedding = -1;
  static constexpr int kHead = Stage::kToTheEnd - 1;

  // Says what the weights and the state that follow go with: a layer, kEmbedding, or kHead for
  // all that comes after the last layer. Loading starts in layer 0.
  void Enter(int layer) const {
    if (on_enter) on_enter(layer);
  }

  const Config& config;
  WeightLoader& loader;
  Backend& backend;
  const Communicator& ranks;
  StateLayout& layout;
  bool fp8_cache = false;  // For keys and values, or latents. An indexer's keys are not rounded so.
  int served_context = 0;  // From --context; 0 is the model's own.
  bool has_drafter = false;
  std::function<void(int layer)> on_enter;  // Unset for a drafter, which all goes with the head.
};

}  // namespace tandem
