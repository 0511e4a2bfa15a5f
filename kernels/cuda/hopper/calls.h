#pragma once

// The fast kernels for sm_90, as library calls. Only nvcc compiles them; in the emulator
// tests/emulator/hopper_calls.cc stands in.

#include <cstddef>

#include "kernels/cuda/products/product.h"

namespace tandem::cuda::hopper {

// For a grouped product's lists of shapes and addresses, and its tensor maps.
inline constexpr size_t kScratchBytes = 512 << 10;

// The operand has one plane, and its rows are in the product's order.
struct ProductCall {
  Product product;
  std::byte* scratch;  // [kScratchBytes], at a multiple of 256.
  int multiprocessors;
};

// CUTLASS, with a block's tile of features and rows. `call` is a ProductCall.
template <int kFeatures, int kRows, bool kGrouped, bool kFloat8>
const char* Multiply(const void* call, CUstream_st* stream);

// The attention kernel on wgmma, for heads of 128 in a bfloat16 or FP8 cache. `params` is an
// AttentionParams without partials.
const char* Attend(const void* params, CUstream_st* stream);

}  // namespace tandem::cuda::hopper
