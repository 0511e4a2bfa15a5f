#pragma once

// The order of integer codes in a row. Codes of 8 bits are bytes, which hold the level in two's
// complement. Narrower ones are a plane of their low four bits, and then a plane of any others.
//
// A plane is 32-bit words, each of which holds several quads: four neighbouring columns, one in
// each byte. So a shift and a mask give a quad as a dot product instruction takes it. The first
// word of the low plane holds these columns:
//
//   byte        3     2     1     0
//   nibbles    7 3   6 2   5 1   4 0

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "kernels/tensor.h"

namespace tandem {

constexpr int LowBits(int bits) { return bits == 8 ? 8 : 4; }

// In bytes from the start of a row.
constexpr int HighPlaneStart(int columns) {
  return (columns + kScaleGroup - 1) / kScaleGroup * (kScaleGroup / 2);
}

// The bits of one column, from a plane that has `bits` for each: 1, 2 or 4.
constexpr int PlaneBitsAt(int bits, const std::byte* plane, int column) {
  const int quads = 8 / bits;  // In a word.
  const int byte = static_cast<int>(plane[column / 4 / quads * 4 + column % 4]);
  return byte >> column / 4 % quads * bits & ((1 << bits) - 1);
}

// From 0 to 2^bits - 1.
inline int CodeAt(int bits, int columns, const std::byte* row, int column) {
  if (bits == 8) return std::to_integer<int>(row[column]) ^ 0x80;
  const int low = PlaneBitsAt(4, row, column);
  return bits == 4 ? low : low | PlaneBitsAt(bits - 4, row + HighPlaneStart(columns), column) << 4;
}

// Writes kBits bits of each of `count` codes, from bit kFirstBit on.
template <int kBits, int kFirstBit>
void PackPlaneOfCodes(const uint8_t* codes, int count, std::byte* plane) {
  constexpr uint32_t kMask = ((1U << kBits) - 1) * 0x01010101;
  for (int column = 0; column < count; column += 32 / kBits, plane += sizeof(uint32_t)) {
    uint32_t word = 0;
    for (int i = 0; i < 8 / kBits; ++i) {
      uint32_t quad = 0;
      std::memcpy(&quad, codes + column + 4 * i, sizeof(quad));
      word |= (quad >> kFirstBit & kMask) << i * kBits;
    }
    std::memcpy(plane, &word, sizeof(word));
  }
}

// Writes a row's codes, which are given one to a byte, as CodeAt returns them, and padded to a
// multiple of kScaleGroup.
inline void PackCodes(const MatrixShape& shape, const uint8_t* codes, std::byte* row) {
  const int bits = TraitsOf(shape.type).bits;
  if (bits == 8) {
    for (int i = 0; i < shape.columns; ++i) row[i] = static_cast<std::byte>(codes[i] ^ 0x80);
    return;
  }
  const int low_bytes = HighPlaneStart(shape.columns);
  PackPlaneOfCodes<4, 0>(codes, 2 * low_bytes, row);
  if (bits == 5) PackPlaneOfCodes<1, 4>(codes, 2 * low_bytes, row + low_bytes);
  if (bits == 6) PackPlaneOfCodes<2, 4>(codes, 2 * low_bytes, row + low_bytes);
}

// Brings whole words of unsigned codes, which have 4 or 8 bits and start with the lowest, into the
// order above.
inline void ReorderPackedCodes(int bits, std::span<std::byte> words) {
  const auto exchange = [](uint32_t word, uint32_t mask, int distance) {
    const uint32_t difference = (word ^ word >> distance) & mask;
    return word ^ difference ^ difference << distance;
  };
  for (size_t at = 0; at < words.size(); at += sizeof(uint32_t)) {
    uint32_t word = 0;
    std::memcpy(&word, &words[at], sizeof(word));
    // The middle two bytes change places, and then the middle two nibbles of each half.
    word = bits == 8 ? word ^ 0x80808080 : exchange(exchange(word, 0xFF00, 8), 0x00F000F0, 4);
    std::memcpy(&words[at], &word, sizeof(word));
  }
}

}  // namespace tandem
