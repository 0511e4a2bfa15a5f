#pragma once

#include <hwy/base.h>

#include "kernels/backend.h"

namespace tandem::cpu {

// A layer's part of a page holds, for each key head, keys as [head_dim, kPageTokens] and then
// values as [kPageTokens, value_dim]. So lanes run across positions in a score and across
// dimensions in a weighted sum, and no sum crosses lanes. In an FP8 cache the elements are codes,
// and a float32 scale for each key and then one for each value follow them.
struct KvLayout {
  explicit KvLayout(const AttentionShape& shape)
      : value_dim(hwy::RoundUpTo(shape.head_dim, 16)),
        key_elements(shape.head_dim * kPageTokens),
        head_elements(key_elements + value_dim * kPageTokens +
                      (shape.fp8_cache ? kScaleBytes : 0)) {}

  static constexpr int kScaleBytes = 2 * kPageTokens * sizeof(float);

  template <class Element>
  Element* Keys(KvView cache, int32_t page, int kv_head) const {
    return reinterpret_cast<Element*>(cache.data + page * cache.page_stride) +
           kv_head * head_elements;
  }

  // Of an FP8 cache, from the head's first code.
  int scales_offset() const { return head_elements - kScaleBytes; }

  int value_dim;  // head_dim, padded to whole vectors.
  int key_elements;
  int head_elements;
};

}  // namespace tandem::cpu
