#pragma once

#include <cmath>
#include <map>
#include <random>
#include <string>

#include "engine/adapters/lora_adapter.h"
#include "engine/engine.h"
#include "engine/loaded_model.h"

namespace tandem {

// An adapter for every `step`th of the modules that the engine's model lets adapters update.
inline LoraAdapter RandomAdapter(Engine& engine, int rank, uint32_t seed, int step = 1) {
  std::map<std::string, std::pair<int, int>> sizes;
  for (const AdaptableProduct& product : engine.runner().model().adaptable) {
    for (const AdaptableProduct::Source& source : product.sources) {
      sizes[source.module] = {source.rows[0].whole, product.columns};
    }
  }
  std::minstd_rand random(seed);
  const auto factor = [&](int rows, int columns) {
    const float bound = 1 / std::sqrt(static_cast<float>(columns));
    std::uniform_real_distribution<float> uniform(-bound, bound);
    std::vector<float> values(static_cast<size_t>(rows) * columns);
    for (float& value : values) value = uniform(random);
    return values;
  };
  LoraAdapter adapter;
  int index = 0;
  for (const auto& [name, size] : sizes) {
    if (index++ % step != 0) continue;
    adapter.modules.push_back(
        {name, rank, 0.5, factor(rank, size.second), factor(size.first, rank)});
  }
  return adapter;
}

}  // namespace tandem
