#pragma once

#include "kernels/paged_cache.h"

namespace tandem {

// The width of a row's queries, keys and values.
inline int QkvColumns(const AttentionShape& shape) {
  return (shape.heads + 2 * shape.kv_heads) * shape.head_dim;
}

}  // namespace tandem
