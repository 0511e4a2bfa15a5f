#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "absl/crc/crc32c.h"

namespace tandem {

#ifdef __x86_64__
// Takes the whole words off `bytes`.
[[gnu::target("sse4.2")]] inline uint32_t ExtendByWords(uint32_t crc,
                                                        std::span<const std::byte>& bytes) {
  uint64_t state = ~crc;
  const size_t whole = bytes.size() / 8 * 8;
  for (size_t at = 0; at < whole; at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[at], sizeof(word));
    state = __builtin_ia32_crc32di(state, word);
  }
  bytes = bytes.subspan(whole);
  return ~static_cast<uint32_t>(state);
}
#endif

// CRC-32C. A prebuilt Abseil computes it without the processor's instruction, several times slower.
inline uint32_t ExtendChecksum(uint32_t crc, std::span<const std::byte> bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) crc = ExtendByWords(crc, bytes);
#endif
  return static_cast<uint32_t>(absl::ExtendCrc32c(
      absl::crc32c_t{crc}, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
}

}  // namespace tandem
