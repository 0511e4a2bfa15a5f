#pragma once

#include <memory>
#include <string>
#include <vector>

#include "engine/load.h"

namespace tandem {

inline constexpr EngineLimits kTinyLimits = {.cache_tokens = 8192, .max_sequences = 4};

// The names of the tiny configs in tests/engine/configs, one or more for each kind of state.
std::vector<std::string> TinyConfigs();
// One of them, on synthetic weights.
std::unique_ptr<Engine> LoadTinyConfig(const std::string& config,
                                       const std::shared_ptr<Backend>& backend,
                                       const EngineLimits& limits = kTinyLimits);
// Likewise with more options, to which it adds the weights and the config's drafter.
std::unique_ptr<Engine> LoadTinyConfigWith(const std::string& config,
                                           const std::shared_ptr<Backend>& backend,
                                           LoadOptions options);

// Runs seeded mixes of prefill, decode, partly kept drafts, prefix reuse and drops over several
// sequences. Expects each row's logits to have the bits of plain decoding.
// It goes beyond `passes` until it has reused a prefix and partly kept a draft. Each
// sequence takes the base or one of so many `adapters`.
void CheckRandomMixes(const std::string& config, const std::shared_ptr<Backend>& backend,
                      int passes, int adapters = 0);
// Likewise on `engine`, against `plain`, which has the same model.
void CheckRandomMixes(Engine& engine, Engine& plain, int passes, int adapters = 0);

}  // namespace tandem
