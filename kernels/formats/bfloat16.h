#pragma once

#include <bit>
#include <cstdint>

namespace tandem {

// The bits of the nearest bfloat16, ties to even. It leaves out the care for NaNs, and so is quick.
inline uint16_t FiniteToBFloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

}  // namespace tandem
