#pragma once

// The Gumbel noise of a draw: a pure function of the request, the output index and the token.

#include <array>
#include <cstdint>
#include <span>

#include "proto/sampling/portable_math.h"
#include "proto/sampling/token.h"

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
TANDEM_HOST_DEVICE inline std::array<uint32_t, 4> Philox(std::array<uint32_t, 4> counter,
                                                         uint64_t key) {
  constexpr auto kMultipliers = kPhiloxMultipliers;  // A kernel cannot refer to the host's arrays.
  constexpr auto kKeySteps = kPhiloxKeySteps;
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t a = uint64_t{kMultipliers[0]} * counter[0];
    const uint64_t b = uint64_t{kMultipliers[1]} * counter[2];
    counter = {static_cast<uint32_t>(b >> 32) ^ counter[1] ^ low_key, static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter[3] ^ high_key, static_cast<uint32_t>(a)};
    low_key += kKeySteps[0];
    high_key += kKeySteps[1];
  }
  return counter;
}

// zlib's CRC-32 of the ids as little-endian 32-bit words.
uint32_t PromptCrc(std::span<const TokenId> prompt);

// A uniform value in (0, 1), from the Philox block (token / 2, index, choice, prompt_crc).
TANDEM_HOST_DEVICE inline double Uniform(const NoiseKey& key, uint32_t index, TokenId token) {
  const auto id = static_cast<uint32_t>(token);
  const std::array<uint32_t, 4> words =
      Philox({id >> 1, index, key.choice, key.prompt_crc}, key.seed);
  const uint64_t bits =
      (id & 1) == 0 ? uint64_t{words[1]} << 32 | words[0] : uint64_t{words[3]} << 32 | words[2];
  return (static_cast<double>(bits >> 12) + 0.5) * 0x1p-52;
}

// -ln(-ln(1 - u))
TANDEM_HOST_DEVICE inline double Gumbel(const NoiseKey& key, uint32_t index, TokenId token) {
  return -portable::Log(-portable::Log1p(-Uniform(key, index, token)));
}

}  // namespace tandem
