#pragma once

#include <algorithm>

#include "kernels/cuda/context.h"

namespace tandem::cuda {

inline constexpr int kMaxHeadDim = 256;

// A layer's part of a page is [kv_heads, keys and values, planes, kPageTokens, dim] in bfloat16.
struct KvLayout {
  int dim;  // head_dim, padded with zeros to a size that has a kernel.
  int planes;

  static KvLayout For(const AttentionShape& shape, const Context& context) {
    return {std::max(32, Bucket(shape.head_dim)), context.planes()};
  }

  // In values. `kind` is 0 for keys and 1 for values.
  TANDEM_HOST_DEVICE int Offset(int kv_head, int kind, int plane, int token) const {
    return (((kv_head * 2 + kind) * planes + plane) * kPageTokens + token) * dim;
  }
  size_t bytes(int kv_heads) const { return sizeof(uint16_t) * Offset(kv_heads, 0, 0, 0); }
};

void RotateAndStore(Context& context, const AttentionShape& shape, const HeadNorms& norms,
                    Tensor rotation, Tensor qkv, KvView cache);

}  // namespace tandem::cuda
