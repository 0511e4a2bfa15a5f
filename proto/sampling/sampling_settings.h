#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "proto/sampling/token.h"

namespace tandem {

// Each token seen c > 0 times among the last `last_n` outputs has its logit divided by `repeat` if
// positive and multiplied by it otherwise, and then loses c * frequency + presence.
struct Penalties {
  float repeat = 1;
  float frequency = 0;
  float presence = 0;
  int last_n = -1;              // Negative: the whole output.
  bool include_prompt = false;  // Whether `repeat` also applies to the prompt's tokens.

  bool operator==(const Penalties&) const = default;
};

struct MirostatSettings {
  float tau = 5;     // Target surprise in bits.
  float eta = 0.1F;  // Adaptation rate.
};

struct LogitBias {
  TokenId token;
  float bias;
};

// A request's policy, with every default resolved. The initial values are the neutral ones.
struct SamplingSettings {
  float temperature = 1;  // 0 is greedy.
  uint32_t top_k = 0;     // 0 is off.
  float top_p = 1;
  float min_p = 0;
  Penalties penalties;
  std::vector<LogitBias> logit_bias;         // At most one entry for a token.
  std::optional<MirostatSettings> mirostat;  // Replaces top_k, top_p and min_p.
};

// Describes the first value that is out of range, by its name in the public API.
std::optional<std::string> FindInvalidSetting(const SamplingSettings& settings, int vocab_size);

}  // namespace tandem
