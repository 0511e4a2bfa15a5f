#include "proto/contract/noise.h"

#include "proto/contract/portable_math.h"

namespace tandem {
namespace {

constexpr std::array<uint32_t, 256> kCrcTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0xEDB88320 : 0);
    table[byte] = crc;
  }
  return table;
}();

}  // namespace

std::array<uint32_t, 4> Philox(std::array<uint32_t, 4> counter, uint64_t key) {
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < kPhiloxRounds; ++round) {
    const uint64_t a = uint64_t{kPhiloxMultipliers[0]} * counter[0];
    const uint64_t b = uint64_t{kPhiloxMultipliers[1]} * counter[2];
    counter = {static_cast<uint32_t>(b >> 32) ^ counter[1] ^ low_key, static_cast<uint32_t>(b),
               static_cast<uint32_t>(a >> 32) ^ counter[3] ^ high_key, static_cast<uint32_t>(a)};
    low_key += kPhiloxKeySteps[0];
    high_key += kPhiloxKeySteps[1];
  }
  return counter;
}

uint32_t PromptCrc(std::span<const TokenId> prompt) {
  uint32_t crc = ~0U;
  for (const TokenId token : prompt) {
    crc ^= static_cast<uint32_t>(token);
    for (int byte = 0; byte < 4; ++byte) crc = (crc >> 8) ^ kCrcTable[crc & 0xFF];
  }
  return ~crc;
}

double Gumbel(const NoiseKey& key, uint32_t index, TokenId token) {
  const auto id = static_cast<uint32_t>(token);
  const std::array<uint32_t, 4> words =
      Philox({id >> 1, index, key.choice, key.prompt_crc}, key.seed);
  const uint32_t low = 2 * (id & 1);
  const uint64_t bits = (uint64_t{words[low + 1]} << 32 | words[low]) >> 12;
  const double u = (static_cast<double>(bits) + 0.5) * 0x1p-52;
  return -portable::Log(-portable::Log1p(-u));
}

}  // namespace tandem
