#pragma once

// The fast kernels for sm_90, as library calls. Only nvcc compiles them; in the emulator
// tests/emulator/hopper_calls.cc stands in.

#include <cstddef>

#include "kernels/cuda/products/product.h"

namespace tandem::cuda::hopper {

// For a grouped product's lists of shapes and addresses, and its tensor maps.
inline constexpr size_t kScratchBytes = 512 << 10;

// The operand has one plane. For CUTLASS its rows are in the product's order.
struct ProductCall {
  Product product;
  std::byte* scratch;  // [kScratchBytes], at a multiple of 256.
  int multiprocessors;
};

// CUTLASS, with a block's tile of features and rows. `call` is a ProductCall.
template <int kFeatures, int kRows, bool kGrouped, bool kFloat8>
const char* Multiply(const void* call, CallPlace place);

// Our own kernel, which also widens quantised weights and gathers rows. With 256 rows it takes only
// quantised weights.
template <int kFeatures, int kRows>
const char* MultiplyByOwn(const void* call, CallPlace place);

// The same, with the tile that holds a batch of an expert's rows.
inline const char* MultiplyExpertsByOwn(const void* call, CallPlace place) {
  const int rows = static_cast<const ProductCall*>(call)->product.grouping.batch_size;
  if (rows <= 32) return MultiplyByOwn<64, 32>(call, place);
  return rows <= 64 ? MultiplyByOwn<64, 64>(call, place) : MultiplyByOwn<128, 128>(call, place);
}

// Attention for long ranges, over a bfloat16 cache. `params` is an AttentionParams without
// partials.
const char* Attend(const void* params, CallPlace place);

}  // namespace tandem::cuda::hopper
