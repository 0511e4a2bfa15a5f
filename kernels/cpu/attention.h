#pragma once

#include <span>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"

namespace tandem::cpu {

struct AttentionArgs {
  AttentionShape shape;
  Tensor qkv;
  KvView cache;
  Tensor sinks;
  std::span<const RowRange> ranges;
  Tensor out;
  Precision precision;
  std::vector<float>& scratch;  // Grown as needed.
};

// Keys are split into blocks at fixed absolute positions. Each block gives a partial softmax, and a
// query's partials are merged in order, so it makes no difference which task computed which.
void Attend(const AttentionArgs& args, ThreadPool& pool);

}  // namespace tandem::cpu
