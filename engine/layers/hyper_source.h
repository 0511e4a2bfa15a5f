#pragma once

#include <string>

#include "engine/checkpoint/weight_loader.h"
#include "engine/layers/hyper_state.h"
#include "engine/parallel/communicator.h"

namespace tandem {

// What the layers of DeepSeek V4 are loaded from, and where their state goes.
struct HyperSource {
  // A checkpoint names its tensors as DeepSeek released them, or after transformers' modules.
  std::string Name(const std::string& parent, const char* released, const char* module) const {
    return parent + (module_names ? module : released);
  }

  WeightLoader& loader;
  const Communicator& ranks;
  HyperLayout& layout;
  bool module_names;
};

}  // namespace tandem
