#include "proto/sampling/noise.h"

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

uint32_t PromptCrc(std::span<const TokenId> prompt) {
  uint32_t crc = ~0U;
  for (const TokenId token : prompt) {
    crc ^= static_cast<uint32_t>(token);
    for (int byte = 0; byte < 4; ++byte) crc = (crc >> 8) ^ kCrcTable[crc & 0xFF];
  }
  return ~crc;
}

}  // namespace tandem
