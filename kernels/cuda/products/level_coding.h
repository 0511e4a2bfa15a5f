#pragma once

#include <cstdint>

namespace tandem::cuda {

// What a kernel needs of a type's traits to turn codes into levels.
struct LevelCoding {
  uint64_t table[2];  // If `has_table`: a byte for each code, which is its level plus `zero`.
  int bits;           // Of a code.
  int zero;           // The unsigned byte that stands for the level 0.
  bool has_table;
};

}  // namespace tandem::cuda
