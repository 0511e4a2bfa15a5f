#pragma once

// The Gumbel noise of a draw: a pure function of the request, the output index and the token.

#include <array>
#include <cstdint>
#include <span>

#include "proto/contract/token.h"

namespace tandem {

struct NoiseKey {
  uint64_t seed = 0;
  uint32_t choice = 0;
  uint32_t prompt_crc = 0;  // So that one seed sent with many prompts gives them different noise.
};

inline constexpr int kPhiloxRounds = 10;
inline constexpr std::array<uint32_t, 2> kPhiloxMultipliers = {0xD2511F53, 0xCD9E8D57};
inline constexpr std::array<uint32_t, 2> kPhiloxKeySteps = {0x9E3779B9, 0xBB67AE85};

// Philox4x32-10 (Salmon et al., 2011).
std::array<uint32_t, 4> Philox(std::array<uint32_t, 4> counter, uint64_t key);

// zlib's CRC-32 of the ids as little-endian 32-bit words.
uint32_t PromptCrc(std::span<const TokenId> prompt);

// -ln(-ln(1 - u)), where u comes from the Philox block (token / 2, index, choice, prompt_crc).
double Gumbel(const NoiseKey& key, uint32_t index, TokenId token);

}  // namespace tandem
