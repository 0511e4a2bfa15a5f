#pragma once

#include <array>
#include <vector>

#include "kernels/cuda/attention/attention_kernel.h"

namespace tandem::cuda {

// Shares a pass's attention out among blocks. No choice made here changes a bit.
class Attention {
 public:
  explicit Attention(Context& context) : context_(context) {}

  void Attend(const AttentionShape& shape, Tensor qkv, KvView cache, Tensor sinks, Tensor out);

 private:
  // Items for one launch.
  struct Batch {
    std::vector<AttentionItem> items;
    const AttentionItem* staged = nullptr;
    int queries = 0;  // The most in an item.
  };

  void Plan(int group, int warps);
  int SegmentsWorthSplitting(const AttentionParams& params) const;
  void LaunchShortRanges(AttentionParams params);
  void LaunchLongRanges(const AttentionParams& params);

  Context& context_;
  // What the batches were planned for. Most models' layers all share one plan.
  std::array<uint64_t, 3> planned_for_ = {};
  Batch short_;  // Ranges with few rows, a warp's queries at a time.
  Batch long_;
};

}  // namespace tandem::cuda
