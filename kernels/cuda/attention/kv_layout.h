#pragma once

#include <algorithm>

#include "kernels/cuda/context.h"

namespace tandem::cuda {

inline constexpr int kMaxHeadDim = 512;

// A layer's part of a page is a slab for the keys and one for the values of each head, in turn. A
// slab is [planes, kPageTokens, dim] in bfloat16, or in an FP8 cache [kPageTokens, dim] codes and
// then a float32 scale for each token.
struct KvLayout {
  int dim;  // head_dim, padded with zeros to a size that has a kernel.
  int planes;
  bool fp8;

  static KvLayout For(const AttentionShape& shape, const Context& context) {
    return {std::max(32, Bucket(shape.head_dim)), context.planes(), shape.fp8_cache};
  }

  TANDEM_HOST_DEVICE int slab_bytes() const {
    return kPageTokens * (fp8 ? dim + 4 : 2 * planes * dim);
  }
  // In bytes. `kind` is 0 for keys and 1 for values.
  TANDEM_HOST_DEVICE int Slab(int kv_head, int kind) const {
    return (kv_head * 2 + kind) * slab_bytes();
  }
  size_t bytes(int kv_heads) const { return Slab(kv_heads, 0); }
};

void RotateAndStore(Context& context, const AttentionShape& shape, const HeadNorms& norms,
                    Tensor rotation, Tensor qkv, KvView cache);

}  // namespace tandem::cuda
