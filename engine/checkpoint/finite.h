#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/formats/weight_types.h"

namespace tandem {

// Whether no value is a NaN or an infinity. `type` is one of the three floats.
inline bool AllFinite(DType type, std::span<const std::byte> values) {
  // It takes a word of values at a time. Adding 1 to an exponent of all ones carries into the sign.
  const bool wide = type == DType::kFloat32;
  const uint64_t in_each = wide ? 0x0000'0001'0000'0001 : 0x0001'0001'0001'0001;
  const uint64_t sign = wide ? 0x8000'0000 : 0x8000;
  const uint64_t one = wide ? 0x80'0000 : type == DType::kFloat16 ? 0x400 : 0x80;
  uint64_t carries = 0;
  const auto add = [&](size_t at, size_t bytes) {
    uint64_t word = 0;
    std::memcpy(&word, values.data() + at, bytes);
    carries |= (word & (sign - one) * in_each) + one * in_each;
  };
  size_t at = 0;
  for (; at + sizeof(uint64_t) <= values.size(); at += sizeof(uint64_t)) add(at, sizeof(uint64_t));
  if (at < values.size()) add(at, values.size() - at);
  return (carries & sign * in_each) == 0;
}

}  // namespace tandem
